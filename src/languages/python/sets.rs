//! Our own list of what a zygote may import beyond a runtime's `preload`. A program's imports only choose among these.

use std::collections::HashSet;

/// Modules that are imported together, and the imports of a program that call for them.
struct Family {
    wanted_for: &'static str,
    modules: &'static str,
}

const STANDARD: Family = Family {
    wanted_for: "csv dataclasses datetime decimal fractions pathlib statistics unittest",
    modules: "csv dataclasses datetime decimal fractions pathlib statistics unittest",
};
const PYTEST: Family = Family { wanted_for: "pytest", modules: "pytest" };
/// `solve` and `simplify` import the last three when they are first called.
const SYMPY: Family = Family {
    wanted_for: "sympy",
    modules: "sympy sympy.abc sympy.physics.units sympy.sets.setexpr sympy.tensor.tensor",
};
const SCIPY: Family = Family {
    wanted_for: "scipy",
    modules: "scipy.integrate scipy.interpolate scipy.linalg scipy.optimize scipy.sparse scipy.special scipy.stats",
};
const SKLEARN: Family = Family {
    wanted_for: "sklearn",
    modules: "sklearn.cluster sklearn.datasets sklearn.ensemble sklearn.linear_model sklearn.metrics \
              sklearn.model_selection sklearn.pipeline sklearn.preprocessing sklearn.svm sklearn.tree",
};
const SEABORN: Family = Family { wanted_for: "seaborn", modules: "seaborn" };
const TORCH: Family = Family { wanted_for: "torch", modules: "torch" };

/// Each with its name, the lightest first. The last has all but pytest, which is too light to be worth a heavier set.
const SETS: [(&str, &[Family]); 11] = [
    ("standard", &[STANDARD]),
    ("pytest", &[STANDARD, PYTEST]),
    ("sympy", &[STANDARD, SYMPY]),
    ("scipy", &[STANDARD, SCIPY]),
    ("sympy,scipy", &[STANDARD, SYMPY, SCIPY]),
    ("sklearn", &[STANDARD, SCIPY, SKLEARN]),
    ("seaborn", &[STANDARD, SCIPY, SEABORN]),
    ("torch", &[STANDARD, TORCH]),
    ("sympy,sklearn,seaborn", &[STANDARD, SYMPY, SCIPY, SKLEARN, SEABORN]),
    ("sympy,sklearn,torch", &[STANDARD, SYMPY, SCIPY, SKLEARN, TORCH]),
    ("all", &[STANDARD, SYMPY, SCIPY, SKLEARN, SEABORN, TORCH]),
];

/// The name and the modules of each set.
pub fn all() -> impl Iterator<Item = (&'static str, Vec<String>)> {
    let modules = |families: &[Family]| {
        families.iter().flat_map(|family| family.modules.split(' ')).map(Into::into).collect()
    };
    SETS.into_iter().map(move |(name, families)| (name, modules(families)))
}

pub fn draws(set: usize) -> bool {
    SETS[set].1.iter().any(|family| family.modules == SEABORN.modules)
}

/// The number of the lightest set that has all that is `imported`. A zygote that has third-party packages has
/// most of the standard family through them, so that alone does not call for a set beside `preloaded` ones.
pub fn choose(imported: &HashSet<&str>, preloaded: bool) -> Option<usize> {
    let is_wanted = |family: &&Family| family.wanted_for.split(' ').any(|name| imported.contains(name));
    let worth = |set: &usize| {
        let worth_of = |family: &Family| if family.modules == PYTEST.modules { 1 } else { 2 };
        SETS[*set].1.iter().filter(is_wanted).map(worth_of).sum::<u32>()
    };
    // Of equals, `max_by_key` takes the last, which in reverse is the lightest.
    (0..SETS.len()).rev().max_by_key(worth).filter(|set| worth(set) > 0 && !(preloaded && *set == 0))
}

#[cfg(test)]
#[test]
fn the_lightest_set_that_serves_is_chosen() {
    let name =
        |imports: &str, preloaded| choose(&imports.split(' ').collect(), preloaded).map(|set| SETS[set].0);
    assert_eq!([name("os math", false), name("csv", true)], [None, None]);
    assert_eq!([name("csv", false), name("sympy csv", true)], [Some("standard"), Some("sympy")]);
    assert_eq!([name("pytest", true), name("pytest sympy", false)], [Some("pytest"), Some("sympy")]);
    assert_eq!([name("scipy sklearn", false), name("seaborn torch", false)], [Some("sklearn"), Some("all")]);
}
