//! Destinations, and the operator's `[network]` table, which says which of them may be granted.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::str::FromStr;

use serde::Deserialize;

use super::address::is_public;

/// In one spelling: a name is in lower case without a last dot, and an IPv4 address is not wrapped in IPv6.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(inner) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            let address: Ipv6Addr = inner.parse().map_err(|_| "that is not an IPv6 address")?;
            return Ok(Self::Address(address.to_canonical()));
        }
        if let Ok(address) = text.parse::<Ipv4Addr>() {
            return Ok(Self::Address(address.into()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        // The C library would read 2130706433 or 0x7f.1 as an address.
        let is_number = |label: &str| label.starts_with("0x") || label.chars().all(|c| c.is_ascii_digit());
        if name.len() > 253
            || !name.split('.').all(is_label)
            || name.rsplit('.').next().is_some_and(is_number)
        {
            return Err("the host must be one ASCII name, an IPv4 address, or an IPv6 address in brackets");
        }
        Ok(Self::Name(name))
    }
}

impl TryFrom<String> for Host {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl Host {
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name == "localhost" || name.ends_with(".localhost"),
            Self::Address(address) => address.is_loopback(),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => write!(f, "{address}"),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

fn split(text: &str) -> Result<(&str, &str), &'static str> {
    text.rsplit_once(':').ok_or("give a host and a port, as in example.com:443")
}

fn parse_port(text: &str) -> Result<u16, &'static str> {
    let port = text.parse().ok().filter(|port| *port != 0 && !text.starts_with('+'));
    port.ok_or("the port must be a number from 1 to 65535")
}

impl FromStr for Destination {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = split(text)?;
        Ok(Self { port: parse_port(port)?, host: host.parse()? })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// An entry of the operator's list.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    hosts: Hosts,
    /// Absent: any.
    pub port: Option<u16>,
}

#[derive(Clone, Debug)]
enum Hosts {
    One(Host),
    /// The names with this ending, which starts with a dot.
    Under(String),
    /// Every name, and every public address.
    Any,
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = || {
            let (host, port) = split(text.strip_prefix("net:").unwrap_or(&text))?;
            let hosts = match host.strip_prefix("*.") {
                _ if host == "*" => Hosts::Any,
                None => Hosts::One(host.parse()?),
                Some(rest) => match rest.parse()? {
                    Host::Name(name) => Hosts::Under(format!(".{name}")),
                    Host::Address(_) => return Err("a name must follow the *"),
                },
            };
            Ok(Self { hosts, port: (port != "*").then(|| parse_port(port)).transpose()? })
        };
        parse().map_err(|problem| format!("{text:?}: {problem}"))
    }
}

impl Pattern {
    /// Its destination, unless it has a wildcard.
    pub fn only_destination(&self) -> Option<Destination> {
        let Hosts::One(host) = &self.hosts else { return None };
        Some(Destination { host: host.clone(), port: self.port? })
    }

    pub fn covers(&self, destination: &Destination) -> bool {
        self.port.is_none_or(|port| port == destination.port)
            && match (&self.hosts, &destination.host) {
                (Hosts::One(host), asked) => host == asked,
                (Hosts::Under(ending), Host::Name(name)) => name.ends_with(ending),
                (Hosts::Under(_), Host::Address(_)) => false,
                (Hosts::Any, Host::Name(_)) => true,
                (Hosts::Any, Host::Address(address)) => is_public(*address),
            }
    }
}

/// An entry of a session's own list. The first that matches a destination decides.
#[derive(Clone, Debug)]
pub struct Rule {
    /// It began with `!`.
    pub denies: bool,
    pub pattern: Pattern,
    /// For a block of addresses: how many of the first bits count.
    prefix: Option<u32>,
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rest = text.strip_prefix('!').unwrap_or(text);
        let (rest, prefix) = match rest
            .split_once('/')
            .and_then(|(host, tail)| Some((host, tail.split_once(':')?)))
        {
            Some((host, (bits, port))) => (format!("{host}:{port}"), Some(bits.parse().unwrap_or(u32::MAX))),
            None => (rest.into(), None),
        };
        let pattern = Pattern::try_from(rest)?;
        match (&pattern.hosts, prefix) {
            (_, None)
            | (Hosts::One(Host::Address(IpAddr::V4(_))), Some(0..=32))
            | (Hosts::One(Host::Address(IpAddr::V6(_))), Some(0..=128)) => {
                Ok(Self { denies: text.starts_with('!'), pattern, prefix })
            }
            _ => Err(format!(
                "{text:?}: a block is an address and the length of its prefix, as in 10.0.0.0/8:443"
            )),
        }
    }
}

impl Rule {
    /// The one destination that it permits, if that is all.
    pub fn only_destination(&self) -> Option<Destination> {
        self.pattern.only_destination().filter(|_| !self.denies && self.prefix.is_none())
    }

    pub fn matches(&self, to: &Destination) -> bool {
        let same_bits = match (&self.pattern.hosts, &to.host) {
            (Hosts::One(Host::Address(IpAddr::V4(a))), Host::Address(IpAddr::V4(b))) => {
                Some((a.to_bits() ^ b.to_bits()).leading_zeros())
            }
            (Hosts::One(Host::Address(IpAddr::V6(a))), Host::Address(IpAddr::V6(b))) => {
                Some((a.to_bits() ^ b.to_bits()).leading_zeros())
            }
            _ => None,
        };
        let has_port = self.pattern.port.is_none_or(|port| port == to.port);
        match self.prefix {
            Some(prefix) => has_port && same_bits >= Some(prefix),
            None => (has_port && matches!(self.pattern.hosts, Hosts::Any)) || self.pattern.covers(to),
        }
    }
}

/// The address of a package index.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Index {
    pub url: String,
    pub destination: Destination,
    pub secure: bool,
}

impl TryFrom<String> for Index {
    type Error = &'static str;

    fn try_from(url: String) -> Result<Self, Self::Error> {
        let Some((scheme @ ("http" | "https"), rest)) = url.split_once("://").filter(|_| !url.contains('\0'))
        else {
            return Err("give a URL that starts with https:// or http://");
        };
        let authority = rest.split('/').next().unwrap_or_default();
        let secure = scheme == "https";
        if authority.contains('@') {
            return Err("programs can read this URL, so it cannot hold a password");
        }
        let destination = match authority.parse() {
            Ok(host) => Destination { host, port: if secure { 443 } else { 80 } },
            Err(_) => authority.parse()?,
        };
        Ok(Self { url, destination, secure })
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub allow: Vec<Pattern>,
    /// Answers that stand in for the system's resolver. The address rule applies to them too.
    pub hosts: BTreeMap<Host, Vec<IpAddr>>,
    /// What pip installs from, in a run that is granted its host and port.
    pub pip_index: Option<Index>,
    /// The same for npm.
    pub npm_registry: Option<Index>,
    /// A file of certificate authorities that system sessions trust, beside the usual ones.
    pub certificates: Option<PathBuf>,
    /// For each run.
    pub connections: NonZeroU64,
    /// For each run, both ways together.
    pub transfer_mb: NonZeroU64,
    /// In place of those two, for a system session, which installs whole toolchains.
    pub system_connections: NonZeroU64,
    pub system_transfer_mb: NonZeroU64,
}

impl Default for Network {
    fn default() -> Self {
        const CAP: NonZeroU64 = NonZeroU64::new(256).unwrap();
        const SYSTEM_CAP: NonZeroU64 = NonZeroU64::new(32_768).unwrap();
        Self {
            allow: Vec::new(),
            hosts: BTreeMap::new(),
            pip_index: None,
            npm_registry: None,
            certificates: None,
            connections: CAP,
            transfer_mb: CAP,
            system_connections: SYSTEM_CAP,
            system_transfer_mb: SYSTEM_CAP,
        }
    }
}

impl Network {
    /// With the caps of a session of that kind.
    pub fn for_session(&self, is_system: bool) -> Self {
        match is_system {
            true => Self {
                connections: self.system_connections,
                transfer_mb: self.system_transfer_mb,
                ..self.clone()
            },
            false => self.clone(),
        }
    }

    pub fn may_grant(&self, destination: &Destination) -> bool {
        self.allow.iter().any(|pattern| pattern.covers(destination))
    }

    /// The address rule: whether a granted destination may be reached at `address`.
    pub fn may_reach(&self, address: SocketAddr) -> bool {
        let host = Host::Address(address.ip().to_canonical());
        is_public(address.ip()) || self.may_grant(&Destination { host, port: address.port() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::budget::tests::seeded;

    fn listing(patterns: &[&str]) -> Network {
        let allow = patterns.iter().map(|text| text.to_string().try_into().unwrap()).collect();
        Network { allow, ..Network::default() }
    }

    #[test]
    fn odd_spellings_of_an_address_are_no_host() {
        for host in
            ["2130706433", "0x7f.1", "0x7f000001", "127.1", "010.0.0.1", "::1", "[::1%1]", "a..b", "", "*"]
        {
            assert!(host.parse::<Host>().is_err(), "{host}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn only_its_own_entry_opens_an_inner_address(tail in any::<[u8; 3]>(), first in prop::sample::select(vec![10, 127]), port in 1..u16::MAX) {
            let ip = Ipv4Addr::new(first, tail[0], tail[1], tail[2]);
            let address = SocketAddr::from((ip, port));
            prop_assert!(!listing(&["*:*", "localhost:*", "*.test:*"]).may_reach(address));
            let network = listing(&[&address.to_string()]);
            prop_assert!(network.may_reach(address) && network.may_reach((ip.to_ipv6_mapped(), port).into()));
            prop_assert!(!network.may_reach((ip, port + 1).into()));
            prop_assert!(!network.may_reach((Ipv4Addr::from(ip.to_bits() ^ 1), port).into()));
        }

        #[test]
        fn a_wildcard_covers_whole_labels(label in "[a-z]{1,8}", name in "[a-z]{1,8}\\.test") {
            let network = listing(&[&format!("*.{name}:443")]);
            let grants = |text: String| network.may_grant(&text.parse().unwrap());
            let under = format!("{label}.{name}");
            prop_assert!(grants(under.to_uppercase() + ".:443"));
            for other in [format!("{under}:80"), format!("{label}{name}:443"), format!("{name}:443"), format!("{under}.x:443")] {
                prop_assert!(!grants(other));
            }
        }
    }
}
