//! Where a jail's proxy may connect to.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use tokio::sync::watch;

use super::groups::Member;
use super::jail::Jail;
use crate::config::budget::Budget;
use crate::config::network::{Destination, Host, Network, Pattern, Rule};
use crate::config::tenants::Rules;

#[derive(Clone)]
pub struct Grants {
    pub listed: BTreeSet<Destination>,
    /// For a session with an open network: all else that these and the operator's list permit. Nothing that such a
    /// session tries stops it.
    pub open: Option<Arc<Rules>>,
    pub network: Arc<Network>,
    /// Its place among the sessions that it reaches by name.
    member: Option<Arc<Member>>,
    /// A session's own list, which must permit a destination too. All copies share it.
    narrowed: watch::Sender<Option<Vec<Rule>>>,
}

impl Grants {
    pub fn of(budget: &Budget, network: &Network) -> Self {
        Self {
            listed: budget.net.clone(),
            open: None,
            member: None,
            network: network.clone().into(),
            narrowed: Default::default(),
        }
    }

    /// `None` if nothing is permitted.
    pub fn open(network: &Network, rules: &Arc<Rules>) -> Option<Self> {
        let own = rules.network.as_deref();
        let named =
            network.allow.iter().chain(own.into_iter().flatten()).filter_map(Pattern::only_destination);
        let listed = named.filter(|to| network.may_grant(to) && rules.may_grant(to)).collect();
        let is_closed = network.allow.is_empty() || own.is_some_and(<[_]>::is_empty);
        let open = Some(rules.clone());
        let network = network.clone().into();
        (!is_closed).then(|| Self { listed, open, network, member: None, narrowed: Default::default() })
    }

    /// For a session that reaches nothing outside, and is not stopped for trying.
    pub fn closed(network: &Network) -> Self {
        let open = Some(Rules { network: Some(Vec::new()), ..Rules::default() }.into());
        Self {
            listed: BTreeSet::new(),
            open,
            network: network.clone().into(),
            member: None,
            narrowed: Default::default(),
        }
    }

    pub fn with_groups(self, member: Member) -> Self {
        Self { member: Some(member.into()), ..self }
    }

    pub(super) fn member(&self) -> Option<&Arc<Member>> {
        self.member.as_ref()
    }

    /// The session of its groups that has this name. That comes before any host of the same name outside.
    pub(super) fn peer(&self, host: &Host) -> Option<Arc<Jail>> {
        self.member.as_ref()?.find(host)
    }

    /// Replaces the session's own list.
    pub fn narrow(&self, rules: Vec<Rule>) {
        self.narrowed.send_replace(Some(rules));
    }

    /// The host's loopback is never reached through a wildcard.
    pub fn cover(&self, to: &Destination) -> bool {
        let permits =
            |rules: &Rules| self.network.may_grant(to) && rules.may_grant(to) && !to.host.is_loopback();
        (self.listed.contains(to) || self.open.as_deref().is_some_and(permits))
            && is_in(&self.narrowed.borrow(), to, None)
    }

    /// Whether any port of it is granted.
    pub fn cover_host(&self, host: &Host) -> bool {
        let narrowed = self.narrowed.borrow().clone();
        let tenants = self.open.iter().flat_map(|rules| rules.network.iter().flatten());
        let named = self
            .network
            .allow
            .iter()
            .chain(tenants)
            .chain(narrowed.iter().flatten().map(|rule| &rule.pattern));
        // Where no list names a port, any one stands for all.
        let ports: BTreeSet<u16> = named.map(|pattern| pattern.port.unwrap_or(1)).collect();
        ports.into_iter().any(|port| self.cover(&Destination { host: host.clone(), port }))
    }

    pub fn share_loopback(&self) -> bool {
        self.listed.iter().any(|destination| destination.host.is_loopback())
    }

    /// Whether a granted destination may be reached at `address`.
    pub fn may_reach(&self, to: &Destination, address: SocketAddr) -> bool {
        self.network.may_reach(address) && is_in(&self.narrowed.borrow(), to, Some(address.ip()))
    }

    /// Returns once the session's own list no longer has `to`, at that address.
    pub async fn revoked(&self, to: &Destination, address: Option<IpAddr>) {
        let _ = self.narrowed.subscribe().wait_for(|narrowed| !is_in(narrowed, to, address)).await;
    }
}

/// A rule that denies an address also denies the names that lead there.
fn is_in(narrowed: &Option<Vec<Rule>>, to: &Destination, address: Option<IpAddr>) -> bool {
    let there =
        address.map(|address| Destination { host: Host::Address(address.to_canonical()), port: to.port });
    let decides =
        |rule: &&Rule| rule.matches(to) || (rule.denies && there.iter().any(|there| rule.matches(there)));
    narrowed.as_ref().is_none_or(|rules| rules.iter().find(decides).is_some_and(|rule| !rule.denies))
}
