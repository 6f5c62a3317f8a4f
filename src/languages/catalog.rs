//! The runtimes that this host has.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::builtin::builtin_name;
use super::environment::Environment;
use super::held::Held;
use super::runtime::{Runtime, find};
use crate::config::roots::{Root, ZygoteProfile};
use crate::config::storage::Storage;
use crate::protocol::MissingRuntime;

/// How many environments an error lists.
const MOST_NAMED: usize = 50;

/// Everything that this host can run. A reload makes a new one. The spawners and the server refer to its parts by index.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Catalog {
    pub runtimes: Vec<Runtime>,
    pub missing: Vec<MissingRuntime>,
    pub environments: Vec<Environment>,
    /// What is wrong with each that cannot be used.
    pub broken_environments: BTreeMap<String, String>,
    pub environments_dir: Option<String>,
    pub storage_dir: Option<String>,
    /// That folder, if it exists.
    pub storage_folder: Option<Held>,
    /// The keeper's number for the configuration that this came from.
    pub configuration: usize,
    pub roots: Vec<Root>,
    pub zygotes: Vec<ZygoteProfile>,
}

impl Catalog {
    /// The host's and those of every environment.
    pub fn all_runtimes(&self) -> impl Iterator<Item = &Runtime> {
        self.runtimes.iter().chain(self.environments.iter().flat_map(|each| &each.runtimes))
    }

    /// Every descriptor in it, always in the same order.
    pub fn held(&self) -> impl Iterator<Item = &Held> {
        let folders =
            self.all_runtimes().flat_map(|runtime| &runtime.host_programs).map(|program| &program.folder);
        folders.chain(self.environments.iter().flat_map(|each| &each.in_use)).chain(&self.storage_folder)
    }

    /// The store of images, which are in no catalog until they are used. Its paths last as long as this catalog.
    pub fn storage(&self) -> Option<Storage> {
        Some(Storage::new(&self.storage_folder.as_ref()?.path()?))
    }

    pub fn find(&self, language: &str) -> Option<&Runtime> {
        find(&self.runtimes, language)
    }

    /// The runtime for `language` there, or why there is none.
    pub fn find_in<'a>(
        &'a self,
        environment: Option<&'a Environment>,
        language: &str,
    ) -> Result<&'a Runtime, String> {
        let on_host = || self.find(language).ok_or_else(|| self.explain_absence(language));
        let Some(environment) = environment else { return on_host() };
        if let Some(own) = environment.of_runtime.as_deref().and_then(|name| self.find(name)) {
            let base = own.definition.base.as_deref().and_then(builtin_name);
            let is_base = base.is_some() && base == builtin_name(language);
            return is_base.then_some(own).or(environment.find(language)).map_or_else(on_host, Ok);
        }
        environment.find(language).ok_or_else(|| {
            let names: Vec<&str> = environment.runtimes.iter().map(|runtime| runtime.name.as_str()).collect();
            let name = &environment.info.name;
            let names = names.join(", ");
            format!("the environment {name} has no runtime \"{language:.64}\"; it has: {names}")
        })
    }

    /// Those that `nscell env create` made.
    pub fn made_environments(&self) -> impl Iterator<Item = &Environment> {
        self.environments.iter().filter(|environment| environment.of_runtime.is_none())
    }

    pub fn environment(&self, name: &str) -> Result<&Environment, String> {
        self.environments.iter().find(|environment| environment.info.name == name).ok_or_else(|| {
            if let Some(cause) = self.broken_environments.get(name) {
                return format!("the environment {name} is broken: {cause}");
            }
            let images = self.storage().map(|storage| storage.image_names()).unwrap_or_default();
            let made = self.made_environments().map(|each| each.info.name.clone());
            let mut names: Vec<String> = made.chain(images).collect();
            if names.len() > MOST_NAMED {
                names.splice(MOST_NAMED.., ["and more".into()]);
            }
            let names = if names.is_empty() { "none".into() } else { names.join(", ") };
            format!("no environment \"{name:.64}\" (`nscell env create` makes one); this host has: {names}")
        })
    }

    /// Why [`Self::find`] found nothing, and what to do about it.
    pub fn explain_absence(&self, language: &str) -> String {
        let language: String = language.chars().take(64).collect();
        let advice = match self
            .missing
            .iter()
            .find(|runtime| builtin_name(&language).is_some_and(|name| name == runtime.name))
        {
            Some(runtime) => format!(" (to get it: {}, then reload or restart the daemon)", runtime.install),
            None => String::new(),
        };
        let names: Vec<&str> = self.runtimes.iter().map(|runtime| runtime.name.as_str()).collect();
        format!("no runtime {language:?}{advice}; this host has: {}", names.join(", "))
    }
}
