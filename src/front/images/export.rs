//! Images as an OCI archive, which `nscell env create --image`, Docker and podman all load. Each has one layer.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use serde_json::json;
use tar::{Builder, EntryType, Header};

use super::layers::Layers;
use super::oci::architecture;
use crate::archive::pack::{BLOCK_BYTES, header, pack};
use crate::config::storage::LayerId;
use crate::hash::{Hashing, hash};
use crate::ipc::store::Exported;

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

fn blob(digest: &str) -> String {
    format!("blobs/sha256/{digest}")
}

fn file_header(name: &str, size: u64) -> Result<Header> {
    let mut header = header(EntryType::Regular, 0o644, (0, 0), 0);
    header.set_size(size);
    header.set_path(name)?;
    header.set_cksum();
    Ok(header)
}

/// Returns a file without a name.
pub fn export(store: &mut Layers, images: &[Exported]) -> Result<File> {
    let file = store.spare_file()?;
    let describe = |kind: &str, digest: &str, size| json!({ "mediaType": kind, "digest": format!("sha256:{digest}"), "size": size });
    let mut index = Vec::new();
    let mut for_docker = Vec::new();
    let mut texts = Vec::new();
    for Exported { layers, config, tags } in images {
        let (digest, size) = append_layer(store, layers, &file)?;
        let rootfs = json!({ "type": "layers", "diff_ids": [format!("sha256:{digest}")] });
        let config =
            json!({ "architecture": architecture(), "os": "linux", "config": config, "rootfs": rootfs })
                .to_string();
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": describe("application/vnd.oci.image.config.v1+json", &hash(&config), config.len() as u64),
            "layers": [describe("application/vnd.oci.image.layer.v1.tar", &digest, size)],
        })
        .to_string();
        let mut entry = describe(MANIFEST, &hash(&manifest), manifest.len() as u64);
        if let Some(tag) = tags.first() {
            entry["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });
        }
        index.push(entry);
        for_docker
            .push(json!({ "Config": blob(&hash(&config)), "RepoTags": tags, "Layers": [blob(&digest)] }));
        texts.extend([manifest, config].map(|text| (blob(&hash(&text)), text)));
    }
    texts.extend([
        ("oci-layout".into(), json!({ "imageLayoutVersion": "1.0.0" }).to_string()),
        ("index.json".into(), json!({ "schemaVersion": 2, "manifests": index }).to_string()),
        ("manifest.json".into(), json!(for_docker).to_string()),
    ]);
    let mut archive = Builder::new(file);
    for (name, text) in texts {
        archive.append(&file_header(&name, text.len() as u64)?, text.as_bytes())?;
    }
    let mut file = archive.into_inner()?;
    Ok(file.rewind().map(|()| file)?)
}

/// Returns its digest and its size. The entry's header is written last, once those are known.
fn append_layer(store: &mut Layers, layers: &[LayerId], mut file: &File) -> Result<(String, u64)> {
    let (top, _mounted) = store.view(layers)?;
    let start = file.seek(SeekFrom::Current(BLOCK_BYTES as i64))?;
    pack((&top, "".as_ref()), store.root_id(), file, |name, found| {
        let is_deletion = name.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".wh."));
        ensure!(!is_deletion, "an image cannot hold {name:?}, since such a name means a deletion there");
        store.allowance.take(found.len()).map(|()| true)
    })?;
    let size = file.stream_position()? - start;
    file.seek(SeekFrom::Start(start))?;
    let digest = Hashing::new(file).finish()?;
    file.write_all_at(file_header(&blob(&digest), size)?.as_bytes(), start - BLOCK_BYTES)?;
    Ok((digest, size))
}
