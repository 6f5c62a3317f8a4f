//! The arithmetic of `wall_ms`, which stands for the time that a program would take on an idle machine.
//!
//! Real time is cut into intervals. In each, the program is charged for the time that it computed and the time that
//! it slept, and not for the time that it waited for a core or for the server.

use std::time::Duration;

/// The most waiting that is believed for each unit of CPU time. Threads that wait for each other count as waiting
/// too, so without a bound a program could hold its jail for as long as it liked.
const MOST_WAIT_PER_CPU: u32 = 64;
/// What a program may wait before it has had any CPU time, in the same units.
const FIRST_CPU: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Default)]
pub struct Interval {
    pub real: Duration,
    pub cpu: Duration,
    /// The waits for a core that ended in it. They may have begun earlier.
    pub waited: Duration,
    /// Whether a thread wanted a core at its end.
    pub runnable: bool,
    /// Whether the server had left an output pipe full, or the client had a tool's call.
    pub held_up: bool,
}

#[derive(Default)]
pub struct Account {
    real: Duration,
    cpu: Duration,
    for_cores: Duration,
    for_server: Duration,
    /// Recent time without CPU use that no wait has explained yet.
    unexplained: Duration,
    runnable: bool,
    /// What the partner has not been charged, for which this program may have been waiting in turn.
    pub partners_waits: Duration,
}

impl Account {
    pub fn add(&mut self, interval: Interval) {
        let idle = interval.real.saturating_sub(interval.cpu);
        let open = self.unexplained + idle;
        let waited = interval.waited.min(open);
        let held_up = if interval.held_up { idle.min(open - waited) } else { Duration::ZERO };
        let left = open - waited - held_up;
        // While a thread is runnable, a wait of any length may still be going on.
        self.unexplained = if interval.runnable { left } else { left.min(idle) };
        self.runnable = interval.runnable;
        self.real += interval.real;
        self.cpu += interval.cpu;
        self.for_cores += waited;
        self.for_server += held_up;
    }

    /// All the time that the program has waited through no fault of its own.
    pub fn waits(&self) -> Duration {
        let in_doubt = if self.runnable { self.unexplained } else { Duration::ZERO };
        (self.for_cores + in_doubt).min((self.cpu + FIRST_CPU) * MOST_WAIT_PER_CPU) + self.for_server
    }

    /// The time that counts against `wall_ms`, for a jail with a quota of `cpus`.
    pub fn charged(&self, cpus: Option<f64>) -> Duration {
        let own = self.real.saturating_sub(self.waits());
        // The kernel counts waiting for a quota as waiting for a core, but that is the program's own limit.
        let at_quota = cpus.map_or(Duration::ZERO, |cpus| self.cpu.div_f64(cpus));
        own.saturating_sub(self.partners_waits).max(own.min(self.cpu)).max(at_quota).min(self.real)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The charge for intervals of 40 ms, each given as CPU time, waits, runnable and held up.
    fn charged(intervals: &[(u64, u64, bool, bool)], cpus: Option<f64>) -> u128 {
        let mut account = Account::default();
        let ms = Duration::from_millis;
        for &(cpu, waited, runnable, held_up) in intervals {
            account.add(Interval { real: ms(40), cpu: ms(cpu), waited: ms(waited), runnable, held_up });
        }
        account.charged(cpus).as_millis()
    }

    #[test]
    fn a_program_is_charged_what_it_would_take_alone() {
        let asleep = (0, 0, false, false);
        let alone = (40, 0, true, false);
        let shared = (10, 30, true, false);
        let starved = (0, 0, true, false);
        let blocked = (0, 0, false, true);
        let table: [(&str, &[_], _, _); 9] = [
            ("asleep", &[asleep; 3], None, 120),
            ("computing alone", &[alone; 3], None, 120),
            ("on two cores", &[(80, 0, true, false); 3], None, 120),
            ("with a quarter of a core", &[shared; 4], None, 40),
            ("a long wait, counted late", &[starved, starved, (10, 110, false, false)], None, 10),
            ("a wait that goes on", &[alone, starved, starved], None, 40),
            ("own threads explain no sleep", &[(40, 400, true, false), asleep, asleep], None, 120),
            ("behind a full pipe", &[alone, blocked, blocked, asleep], None, 80),
            ("held to its own quota", &[shared; 4], Some(0.25), 160),
        ];
        for (name, intervals, cpus, expected) in table {
            assert_eq!(charged(intervals, cpus), expected, "{name}");
        }
    }

    #[test]
    fn waiting_cannot_stop_the_clock_for_ever() {
        assert!(charged(&[(0, 40, true, false); 1000], None) > 38_000);
    }
}
