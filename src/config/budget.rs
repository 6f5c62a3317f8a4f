//! Effect budgets: what a request's `allow` says, and what the operator lets it say.

use std::collections::BTreeSet;

use super::network::Destination;

const MAX_EFFECTS: usize = 256;
/// Effects that only a runtime can withhold. They are handed to one that does.
pub const HANDED_ON: [&str; 5] = ["clock", "rand", "env", "ffi", "declassify"];

/// `io` is always implied.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    pub fs: bool,
    pub proc: bool,
    pub net: BTreeSet<Destination>,
    pub handed_on: BTreeSet<&'static str>,
}

impl Budget {
    /// What a request without `allow` may do.
    pub fn usual() -> Self {
        Self { fs: true, proc: true, ..Self::default() }
    }

    /// The error names the effect that is wrong.
    pub fn parse(effects: &[String]) -> Result<Self, String> {
        if effects.len() > MAX_EFFECTS {
            return Err(format!("there are {} effects, and the most is {MAX_EFFECTS}", effects.len()));
        }
        let mut budget = Self::default();
        for effect in effects {
            let quoted = || format!("{:?}", format!("{effect:.300}"));
            match effect.trim() {
                "io" => {}
                "fs" => budget.fs = true,
                "proc" => budget.proc = true,
                "net" => return Err("\"net\" needs a destination, as in net:example.com:443".into()),
                other => match (other.strip_prefix("net:"), HANDED_ON.iter().find(|name| **name == other)) {
                    (Some(place), _) => {
                        budget
                            .net
                            .insert(place.parse().map_err(|problem| format!("{}: {problem}", quoted()))?);
                    }
                    (_, Some(name)) => _ = budget.handed_on.insert(name),
                    _ => {
                        let rest = HANDED_ON.join(", ");
                        return Err(format!(
                            "unknown effect {}; there are: io, fs, proc, net:HOST:PORT, {rest}",
                            quoted()
                        ));
                    }
                },
            }
        }
        Ok(budget)
    }

    /// As `allow` would list it.
    pub fn effects(&self) -> Vec<String> {
        let plain = [("io", true), ("fs", self.fs), ("proc", self.proc)];
        let plain = plain.into_iter().filter_map(|(name, granted)| granted.then_some(name));
        let net = self.net.iter().map(|destination| format!("net:{destination}"));
        plain.chain(self.handed_on.iter().copied()).map(String::from).chain(net).collect()
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    pub fn seeded() -> ProptestConfig {
        ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() }
    }

    fn effect() -> impl Strategy<Value = String> {
        prop_oneof![
            "io|fs|proc|clock|rand|env|ffi",
            "net:([a-zA-Z0-9]{1,8}\\.){0,3}[a-zA-Z]{1,5}\\.?:[1-9][0-9]{0,3}",
            (any::<std::net::IpAddr>(), 1..=u16::MAX)
                .prop_map(|to| format!("net:{}", std::net::SocketAddr::from(to))),
        ]
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_budget_reads_back_as_itself_in_any_order(mut effects in prop::collection::vec(effect(), 0..8)) {
            let budget = Budget::parse(&effects).unwrap();
            prop_assert_eq!(&Budget::parse(&budget.effects()).unwrap(), &budget);
            effects.reverse();
            prop_assert_eq!(Budget::parse(&effects).unwrap(), budget);
        }

        #[test]
        fn nothing_is_granted_that_was_not_listed(effects in prop::collection::vec(effect(), 0..8)) {
            let budget = Budget::parse(&effects).unwrap();
            let listed = |name: &str| effects.iter().any(|one| one == name);
            prop_assert_eq!((budget.fs, budget.proc), (listed("fs"), listed("proc")));
            prop_assert!(budget.handed_on.iter().all(|name| listed(name)));
            prop_assert!(budget.net.len() <= effects.iter().filter(|one| one.starts_with("net:")).count());
        }

        #[test]
        fn one_unknown_effect_is_an_error_that_names_it(mut effects in prop::collection::vec(effect(), 0..4), odd in "[a-z]{11,20}") {
            effects.insert(effects.len() / 2, odd.clone());
            prop_assert!(Budget::parse(&effects).unwrap_err().contains(&odd));
        }

        #[test]
        fn what_is_accepted_holds_no_separator(text in "net:(\\PC{0,12}|[a-c0-9.,:@/ \\[\\]*%-]{0,12})(:[0-9+-]{0,6})?") {
            for effect in Budget::parse(&[text]).iter().flat_map(Budget::effects) {
                prop_assert!(effect.chars().all(|c| c.is_ascii_alphanumeric() || ".:-_[]".contains(c)), "{effect}");
            }
        }
    }
}
