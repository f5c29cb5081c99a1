//! The spec and status of a Package.

use crate::schema::Rule::{DefaultsTo, KeyedBy, Label, NotEmpty, OneOf, Pattern};
use crate::{Package, StoredCondition, Time, find_condition};

/// An archive of fewer bytes than this is stored in the Package itself.
pub const LITERAL_LIMIT: usize = 256 * 1024;

objects! {
    pub struct PackageSpec {
        pub environment: EnvironmentRef = Required "environment";
        /// What the builder gets.
        pub source: Archive = Always "source";
        /// What runs. A build writes it.
        pub deployment: Archive = Always "deployment";
        /// Overrides the Environment's build command.
        pub build_command: String = Optional "buildcmd";
    }

    pub struct EnvironmentRef {
        /// Empty, or the object's own namespace.
        pub namespace: String = Required "namespace";
        pub name: String = Optional "name" [Label];
    }

    pub struct Archive {
        pub type_: String = Optional "type" [OneOf(&["", "literal", "url", "oci"])];
        /// A single file or a zip.
        pub literal: Vec<u8> = Optional "literal";
        pub url: String = Optional "url";
        pub checksum: Checksum = Always "checksum";
        pub oci: Option<OciArchive> = Optional "oci";
    }

    pub struct Checksum {
        pub type_: String = Optional "type" [OneOf(&["", "sha256"])];
        /// In hexadecimal.
        pub sum: String = Optional "sum";
    }

    pub struct OciArchive {
        pub image: String = Required "image" [NotEmpty];
        pub digest: String =
            Optional "digest" [Pattern("^sha256:[a-f0-9]{64}$", "sha256: and 64 lower-case hex digits")];
        pub sub_path: String = Optional "subPath";
        pub image_pull_secrets: Vec<LocalRef> = Optional "imagePullSecrets";
    }

    pub struct LocalRef {
        pub name: String = Optional "name";
    }

    pub struct PackageStatus {
        pub build_status: String = Optional "buildstatus"
            [OneOf(&["", "pending", "running", "succeeded", "failed", "none"]), DefaultsTo("pending")];
        pub build_log: String = Optional "buildlog";
        pub last_update_timestamp: Option<Time> = Always "lastUpdateTimestamp";
        pub conditions: Vec<StoredCondition> = Optional "conditions" [KeyedBy("type")];
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BuildStatus {
    Pending,
    Running,
    Succeeded,
    Failed,
    /// There is nothing to build.
    None,
}

impl BuildStatus {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::None => "none",
        }
    }
}

impl Package {
    /// `None` until a controller has seen the Package.
    pub fn build_status(&self) -> Option<BuildStatus> {
        use BuildStatus as B;
        [B::Pending, B::Running, B::Succeeded, B::Failed, B::None]
            .into_iter()
            .find(|status| status.as_str() == self.status.build_status)
    }

    /// What the builder says of a build that waits for its turn.
    pub fn queued_because(&self) -> Option<&str> {
        let queued = self.status.condition("Ready").filter(|ready| ready.reason == "BuildPending");
        queued.map(|ready| ready.message.as_str())
    }
}

impl PackageStatus {
    pub fn condition(&self, type_: &str) -> Option<&StoredCondition> {
        find_condition(&self.conditions, type_)
    }
}

impl Archive {
    pub fn from_literal(bytes: Vec<u8>) -> Self {
        Self { type_: "literal".to_owned(), literal: bytes, ..Self::default() }
    }

    /// `sha256` is in hexadecimal, or empty for an archive that is not checked.
    pub fn from_url(url: impl Into<String>, sha256: &str) -> Self {
        let type_ = if sha256.is_empty() { "" } else { "sha256" }.to_owned();
        let checksum = Checksum { type_, sum: sha256.to_owned(), ..Checksum::default() };
        Self { type_: "url".to_owned(), url: url.into(), checksum, ..Self::default() }
    }

    /// Whether it names no content; `type` plays no part.
    pub fn is_empty(&self) -> bool {
        self.literal.is_empty() && self.url.is_empty() && self.oci.is_none()
    }
}
