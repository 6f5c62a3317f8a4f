//! Whose turn it is: client processes take turns, then their connections, and then the oldest request goes first, or
//! the one whose [group](Group) has used the least time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::server::clients::group::Group;
use crate::server::clients::peer::{Caller, Peer};

/// Orders waiters by request, then by arrival.
pub type Key = (u64, u64);

pub struct Queue<T> {
    arrivals: u64,
    /// For each client process, its connections that have waiters. Both rings turn as waiters leave.
    processes: VecDeque<VecDeque<Line<T>>>,
}

struct Line<T> {
    peer: Arc<Peer>,
    waiters: BTreeMap<Key, (Option<Arc<Group>>, T)>,
}

impl<T> Line<T> {
    fn next(&self) -> Option<(Key, &T)> {
        let oldest = self.waiters.first_key_value().filter(|_| !self.peer.is_behind())?;
        let used = |group: &Option<Arc<Group>>| group.as_deref().map(Group::use_after_next);
        let (key, (_, waiter)) = match oldest {
            (_, (None, _)) => oldest,
            _ => self.waiters.iter().min_by_key(|(_, (group, _))| used(group))?,
        };
        Some((*key, waiter))
    }
}

/// What to do with the waiter whose turn it is.
pub enum Choice {
    Take,
    /// Its connection misses this turn.
    Pass,
    /// It keeps its turn, and nobody overtakes it.
    Hold,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { arrivals: 0, processes: VecDeque::new() }
    }
}

impl<T> Queue<T> {
    pub fn push(&mut self, caller: &Caller, waiter: T) -> Key {
        fn find_or_add<T>(ring: &mut VecDeque<T>, is: impl Fn(&T) -> bool, new: T) -> &mut T {
            let index = ring.iter().position(is).unwrap_or_else(|| {
                ring.push_back(new);
                ring.len() - 1
            });
            &mut ring[index]
        }
        let peer = &caller.peer;
        let same_process = |lines: &VecDeque<Line<T>>| {
            lines.front().is_some_and(|line| (line.peer.uid, line.peer.pid) == (peer.uid, peer.pid))
        };
        let lines = find_or_add(&mut self.processes, same_process, VecDeque::new());
        let new = Line { peer: peer.clone(), waiters: BTreeMap::new() };
        self.arrivals += 1;
        let key = (caller.serial, self.arrivals);
        find_or_add(lines, |line| line.peer.serial == peer.serial, new)
            .waiters
            .insert(key, (caller.group.get().cloned(), waiter));
        key
    }

    pub fn remove(&mut self, key: Key) -> Option<T> {
        let mut found = None;
        self.processes.retain_mut(|lines| {
            lines.retain_mut(|line| {
                found = line.waiters.remove(&key).map(|(_, waiter)| waiter).or(found.take());
                !line.waiters.is_empty()
            });
            !lines.is_empty()
        });
        found
    }

    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
    }

    /// The first waiter, in the order of turns, that `choose` takes. A client that is behind with its reading passes.
    pub fn pop(&mut self, choose: impl Fn(&T) -> Choice) -> Option<T> {
        for _ in 0..self.processes.len() {
            let mut lines = self.processes.pop_front()?;
            let mut found = None;
            for _ in 0..lines.len() {
                let mut line = lines.pop_front()?;
                match line.next().map(|(key, waiter)| (choose(waiter), key)) {
                    Some((Choice::Take, key)) => found = line.waiters.remove(&key).map(|(_, waiter)| waiter),
                    Some((Choice::Hold, _)) => {
                        lines.push_front(line);
                        self.processes.push_front(lines);
                        return None;
                    }
                    _ => {}
                }
                lines.extend((!line.waiters.is_empty()).then_some(line));
                if found.is_some() {
                    break;
                }
            }
            self.processes.extend((!lines.is_empty()).then_some(lines));
            if found.is_some() {
                return found;
            }
        }
        None
    }
}
