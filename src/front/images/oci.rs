//! The documents that describe an image, and the way from an index to the one for this machine.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::config::image::{ImageConfig, or_default};
use crate::config::reference::digest_hex;
use crate::config::storage::Image;
use crate::hash::hash;

const MAX_DOCUMENT_BYTES: u64 = 8 << 20;
const MAX_NESTED_INDEXES: usize = 4;

/// This machine's processor, as images name it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// An index or a manifest.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    #[serde(deserialize_with = "or_default")]
    layers: Vec<Descriptor>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Descriptor {
    pub digest: String,
    pub size: u64,
    platform: Option<Platform>,
    #[serde(deserialize_with = "or_default")]
    pub annotations: BTreeMap<String, String>,
    #[serde(rename = "artifactType")]
    artifact_type: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl Platform {
    fn fits(&self) -> bool {
        ["", "linux"].contains(&self.os.as_str())
            && ["", architecture()].contains(&self.architecture.as_str())
    }

    fn name(&self) -> String {
        format!(
            "{:.32}/{:.32}",
            self.os.escape_debug().to_string(),
            self.architecture.escape_debug().to_string()
        )
    }
}

impl Descriptor {
    /// Signatures and attestations lie beside images in an index.
    pub fn is_image(&self) -> bool {
        let name = self.annotations.get("org.opencontainers.image.ref.name");
        self.artifact_type.as_ref().is_none_or(|kind| kind.contains("image.config"))
            && self.platform.as_ref().is_none_or(|platform| platform.os != "unknown")
            && !name.is_some_and(|name| name.contains("sha256-"))
    }

    pub fn hex(&self) -> Result<&str> {
        digest_hex(&self.digest).with_context(|| format!("{:.100?} is not a SHA-256 digest", self.digest))
    }
}

/// An image whose layers are yet to be fetched.
pub struct Described {
    pub digest: String,
    /// Without layers.
    pub image: Image,
    /// Lowest first: where each is, and the hash that it has once it is decompressed.
    pub layers: Vec<(Descriptor, String)>,
}

impl Described {
    pub fn new(digest: String, config: &[u8], layers: Vec<Descriptor>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Config {
            #[serde(flatten)]
            platform: Platform,
            #[serde(default, deserialize_with = "or_default")]
            config: ImageConfig,
            rootfs: Rootfs,
        }
        #[derive(Deserialize)]
        struct Rootfs {
            #[serde(default, deserialize_with = "or_default")]
            diff_ids: Vec<String>,
        }
        let Config { platform, config, rootfs } =
            serde_json::from_slice(config).context("its configuration is not an image's")?;
        ensure!(
            platform.fits(),
            "it is for {}, and this machine is linux/{}",
            platform.name(),
            architecture()
        );
        let hashes = rootfs.diff_ids.iter().map(|id| digest_hex(id).map(String::from));
        let hashes: Vec<_> = hashes.collect::<Option<_>>().context("a layer's digest is malformed")?;
        ensure!(hashes.len() == layers.len(), "its manifest and its configuration list different layers");
        Ok(Self { digest, image: config.into(), layers: layers.into_iter().zip(hashes).collect() })
    }
}

pub fn read_document(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_DOCUMENT_BYTES, "a manifest or configuration has more than 8 MiB");
    Ok(bytes)
}

pub fn verified(bytes: Vec<u8>, digest: &str) -> Result<Vec<u8>> {
    ensure!(digest_hex(digest) == Some(&hash(&bytes)), "what came as {digest} has another digest");
    Ok(bytes)
}

/// What [`describe`] asks for.
pub enum Part {
    Manifest,
    Config,
}

/// Follows `document`, an index or a manifest, to an image.
pub fn describe(
    mut document: Vec<u8>,
    fetch: impl Fn(Part, &Descriptor) -> Result<Vec<u8>>,
) -> Result<Described> {
    let fetch = |part, descriptor: &Descriptor| {
        descriptor.hex()?;
        verified(fetch(part, descriptor)?, &descriptor.digest)
    };
    for _ in 0..MAX_NESTED_INDEXES {
        let parsed: Document = serde_json::from_slice(&document).context("its manifest is malformed")?;
        let Some(listed) = parsed.manifests else {
            let config =
                parsed.config.context("its manifest has no configuration; schema 1 is not supported")?;
            parsed.layers.iter().try_for_each(|layer| layer.hex().map(drop))?;
            return Described::new(
                format!("sha256:{}", hash(&document)),
                &fetch(Part::Config, &config)?,
                parsed.layers,
            );
        };
        document = fetch(Part::Manifest, choose(&listed)?)?;
    }
    bail!("its indexes are nested more than {MAX_NESTED_INDEXES} deep")
}

/// The image for this machine. Of several, the one that asks least of the processor.
pub fn choose(listed: &[Descriptor]) -> Result<&Descriptor> {
    let images = || listed.iter().filter(|each| each.is_image());
    let fitting = images().filter(|each| each.platform.as_ref().is_none_or(Platform::fits));
    fitting.min_by_key(|each| each.platform.as_ref().map(|platform| &platform.variant)).with_context(|| {
        let names: Vec<_> =
            images().filter_map(|each| Some(each.platform.as_ref()?.name())).take(20).collect();
        format!("it is for {}, and this machine is linux/{}", names.join(", "), architecture())
    })
}
