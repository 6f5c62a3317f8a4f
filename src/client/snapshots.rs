//! Snapshots, forks and pauses.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::calls::Client;
use super::error::Error;
use super::transfer::{Download, Upload};
use crate::protocol::{PutAway, SessionInfo, SnapshotInfo, SnapshotOptions, Snapshots};

impl Client {
    /// Stops all of a session's processes, and its clocks.
    pub async fn pause_session(&self, session: &str, put_away: PutAway) -> Result<SessionInfo, Error> {
        self.call("session_pause", &json!({ "session": session, "put_away": put_away })).await
    }

    /// Lets a paused session go on, for `lifetime_ms` from now or else for what it had left.
    pub async fn resume_session(
        &self,
        session: &str,
        lifetime_ms: Option<u64>,
    ) -> Result<SessionInfo, Error> {
        self.call("session_resume", &json!({ "session": session, "lifetime_ms": lifetime_ms })).await
    }

    /// Opens `count` sessions with a system session's present files and its settings. Processes and variables are not copied.
    pub async fn fork_session(
        &self,
        session: &str,
        count: usize,
        lifetime_ms: Option<u64>,
    ) -> Result<Vec<SessionInfo>, Error> {
        #[derive(Deserialize)]
        struct Forks {
            sessions: Vec<SessionInfo>,
        }
        let fields = json!({ "session": session, "count": count, "lifetime_ms": lifetime_ms });
        Ok(self.call::<Forks>("session_fork", &fields).await?.sessions)
    }

    /// Saves a system session's files as an environment of the caller's tenant.
    pub async fn snapshot_session(
        &self,
        session: &str,
        options: &SnapshotOptions,
    ) -> Result<SnapshotInfo, Error> {
        let mut fields = json!(options);
        fields["session"] = session.into();
        self.call("session_snapshot", &fields).await
    }

    /// Makes a snapshot with the files of another, or of an image. No file is copied.
    pub async fn copy_snapshot(
        &self,
        source: &str,
        options: &SnapshotOptions,
    ) -> Result<SnapshotInfo, Error> {
        let mut fields = json!(options);
        fields["snapshot"] = source.into();
        self.call("snapshot_copy", &fields).await
    }

    /// Makes a snapshot of an image in a registry. `login` is a user and a password. Without a `name`, the snapshot is
    /// named after the image's digest and gets its tag. It waits for the tenant's other pulls.
    pub async fn pull_snapshot(
        &self,
        image: &str,
        name: Option<&str>,
        login: Option<(&str, &str)>,
    ) -> Result<SnapshotInfo, Error> {
        let (username, password) = login.unzip();
        self.call(
            "snapshot_pull",
            &json!({ "image": image, "name": name, "username": username, "password": password }),
        )
        .await
    }

    /// Makes a snapshot of each image in an archive, such as `docker save` writes.
    pub fn load_snapshots(&self) -> Result<Upload<Snapshots>, Error> {
        self.upload("snapshot_load", &json!({}))
    }

    /// The tenant's snapshots, oldest first; with `only`, just that one.
    pub async fn list_snapshots(&self, only: Option<&str>) -> Result<Vec<SnapshotInfo>, Error> {
        Ok(self.call::<Snapshots>("snapshot_list", &json!({ "snapshot": only })).await?.snapshots)
    }

    /// As [`Self::list_snapshots`], with the operator's images. `only` may also be a tag.
    pub async fn list_images(&self, only: Option<&str>) -> Result<Vec<SnapshotInfo>, Error> {
        Ok(self
            .call::<Snapshots>("snapshot_list", &json!({ "snapshot": only, "images": true }))
            .await?
            .snapshots)
    }

    /// Gives a snapshot some tags, which other snapshots lose, and takes some away.
    pub async fn tag_snapshot(
        &self,
        snapshot: &str,
        tags: &[String],
        untag: &[String],
    ) -> Result<SnapshotInfo, Error> {
        self.call("snapshot_update", &json!({ "snapshot": snapshot, "tags": tags, "untag": untag })).await
    }

    /// Sets one of a snapshot's notes. Empty text removes it.
    pub async fn set_snapshot_note(
        &self,
        snapshot: &str,
        name: &str,
        text: &str,
    ) -> Result<SnapshotInfo, Error> {
        self.call("snapshot_update", &json!({ "snapshot": snapshot, "notes": { name: text } })).await
    }

    /// Sessions and snapshots that were made from it keep their files.
    pub async fn remove_snapshot(&self, snapshot: &str) -> Result<(), Error> {
        self.call::<IgnoredAny>("snapshot_remove", &json!({ "snapshot": snapshot })).await.map(drop)
    }

    /// Packs a snapshot or an image, and any `more`, as an archive that `docker load` takes too.
    pub fn export_snapshot(&self, snapshot: &str, more: &[String]) -> Result<Download, Error> {
        self.download("snapshot_export", &json!({ "snapshot": snapshot, "more": more }))
    }
}
