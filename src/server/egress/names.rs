//! A system session's name server. It gives each granted name a made-up address, and asks nobody.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use super::gate::Gate;
use crate::config::network::Host;
use crate::ipc::layout::OWN_ADDRESS;

const FIRST_NAMES_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 0);
/// Of names, and of destinations, in a session's life.
const MAX_NUMBERED: usize = 16_384;
/// An address never changes, but a grant may.
const SECONDS_TO_KEEP: u32 = 1;

/// Gives each thing the next address of a block, for good.
pub struct Numbered<T> {
    first: Ipv4Addr,
    things: Vec<T>,
    addresses: BTreeMap<T, Ipv4Addr>,
}

impl<T: Clone + Ord> Numbered<T> {
    pub fn new(first: Ipv4Addr) -> Self {
        Self { first, things: Vec::new(), addresses: BTreeMap::new() }
    }

    /// `None` if the block is used up.
    pub fn add(&mut self, thing: T) -> Option<Ipv4Addr> {
        if !self.addresses.contains_key(&thing) && self.things.len() < MAX_NUMBERED {
            self.addresses.insert(thing.clone(), (self.first.to_bits() + self.things.len() as u32).into());
            self.things.push(thing.clone());
        }
        self.address_of(&thing)
    }

    pub fn address_of(&self, thing: &T) -> Option<Ipv4Addr> {
        self.addresses.get(thing).copied()
    }

    pub fn at(&self, address: Ipv4Addr) -> Option<&T> {
        self.things.get(address.to_bits().checked_sub(self.first.to_bits())? as usize)
    }
}

pub struct Names(Numbered<Host>);

impl Names {
    pub fn new() -> Self {
        Self(Numbered::new(FIRST_NAMES_ADDRESS))
    }

    /// The name that an address stands for, or else the address itself.
    pub fn host_at(&self, address: Ipv4Addr) -> Host {
        self.0.at(address).cloned().unwrap_or(Host::Address(address.into()))
    }

    pub fn answer(&mut self, gate: &Gate, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let [question] = &query.questions[..] else { return None };
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        let wants_address = question.qtype == QTYPE::TYPE(TYPE::A);
        match question.qname.to_string().parse() {
            Ok(host @ Host::Name(_))
                if gate.grants.peer(&host).is_some()
                    || !host.is_loopback() && gate.grants.cover_host(&host) =>
            {
                let is_own = gate.grants.member().is_some_and(|member| member.is_called(&host));
                match wants_address.then(|| if is_own { Some(OWN_ADDRESS) } else { self.0.add(host) }) {
                    Some(Some(address)) => {
                        let name = question.qname.clone();
                        let data = RData::A(address.into());
                        reply.answers.push(ResourceRecord::new(name, CLASS::IN, SECONDS_TO_KEEP, data));
                    }
                    Some(None) => *reply.rcode_mut() = RCODE::ServerFailure,
                    None => {}
                }
            }
            other => {
                other.into_iter().filter(|_| wants_address).for_each(|host| gate.ledger.deny(host));
                *reply.rcode_mut() = RCODE::NameError;
            }
        }
        reply.build_bytes_vec_compressed().ok()
    }
}
