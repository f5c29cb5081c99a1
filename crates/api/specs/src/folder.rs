//! What a spec folder holds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use meitner_resources::{
    Environment, Function, HttpTrigger, Kind, KubernetesWatchTrigger, MessageQueueTrigger, Package,
    TimeTrigger, Violation, kubify,
};
use serde_json::{Value, json};

use crate::Diagnostic;

/// How a Package's `url` names an [`ArchiveSpec`].
pub const ARCHIVE_SCHEME: &str = "archive://";

/// The kinds that a folder can hold, each after those that it refers to.
pub const SPEC_KINDS: &[Kind] = &[
    Environment::KIND,
    Package::KIND,
    Function::KIND,
    HttpTrigger::KIND,
    KubernetesWatchTrigger::KIND,
    TimeTrigger::KIND,
    MessageQueueTrigger::KIND,
];

#[derive(Clone, Debug, Default)]
pub struct Specs {
    pub dir: PathBuf,
    pub deployment: Option<DeploymentConfig>,
    pub archives: Vec<ArchiveSpec>,
    pub objects: Vec<SpecObject>,
    /// From reading. [`Specs::validate`] repeats them.
    pub warnings: Vec<Diagnostic>,
    /// Skipped documents that look like an object with a misspelt kind.
    pub(crate) suspect_documents: Vec<Diagnostic>,
    /// From [`Specs::place`].
    pub(crate) default_namespace: String,
}

/// Objects that carry this `uid` belong to the folder.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeploymentConfig {
    pub name: String,
    pub uid: String,
}

/// An `ArchiveUploadSpec`: local files that a Package names as `archive://NAME`.
#[derive(Clone, Debug, Default)]
pub struct ArchiveSpec {
    pub name: String,
    pub include: Vec<String>,
    pub exclude: Vec<String>,
    /// Where the patterns start; empty for the parent of the spec folder.
    pub root_dir: String,
    pub origin: Origin,
}

#[derive(Clone, Debug)]
pub struct SpecObject {
    pub kind: &'static Kind,
    /// As the kind's type writes it, without a status.
    pub value: Value,
    pub origin: Origin,
}

/// Where a document and its fields were written.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub file: PathBuf,
    /// By field path; the empty path is the document.
    pub(crate) lines: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub(crate) fn of(kind: &'static str, object: &Value) -> Self {
        let field = |key: &str| text(&object["metadata"][key]).to_owned();
        Self { kind, namespace: field("namespace"), name: field("name") }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {}{slash}{}", self.kind, self.namespace, self.name)
    }
}

impl Origin {
    /// A problem at the line of `field`, or of the nearest field around it that was written.
    pub(crate) fn problem(&self, mut field: &str, message: String) -> Diagnostic {
        while !field.is_empty() && !self.lines.contains_key(field) {
            field = &field[..field.rfind(['.', '[']).unwrap_or(0)];
        }
        Diagnostic { file: self.file.clone(), line: self.lines.get(field).copied().unwrap_or(1), message }
    }

    pub(crate) fn place(&self) -> String {
        format!("{}:{}", self.file.display(), self.lines.get("").unwrap_or(&1))
    }
}

impl ArchiveSpec {
    /// An archive for the object `owner`. `include` is relative to the parent of the spec folder.
    pub fn new(owner: &str, include: Vec<String>) -> Self {
        Self { name: kubify(owner), include, ..Self::default() }
    }

    /// What a Package holds in place of the archive.
    pub fn url(&self) -> String {
        format!("{ARCHIVE_SCHEME}{}", self.name)
    }

    /// The document for [`crate::save`], of one that [`Self::new`] made.
    pub fn to_json(&self) -> Value {
        json!({"kind": "ArchiveUploadSpec", "name": self.name, "include": self.include})
    }
}

impl SpecObject {
    pub fn key(&self) -> Key {
        Key::of(self.kind.kind, &self.value)
    }

    pub(crate) fn problem(&self, field: &str, message: impl Into<String>) -> Diagnostic {
        self.origin.problem(field, format!("{}: {}", self.key(), Violation::new(field, message)))
    }

    /// The fields of a Package that say `archive://NAME`, with each name.
    pub(crate) fn archive_names(&self) -> impl Iterator<Item = (&'static str, &str)> {
        ["source", "deployment"].into_iter().filter_map(|field| {
            Some((field, text(&self.value["spec"][field]["url"]).strip_prefix(ARCHIVE_SCHEME)?))
        })
    }

    fn place(&mut self, default: &str, force: bool) {
        let written = self.key().namespace;
        let moved = force || written.is_empty();
        let namespace = if moved { default } else { &written };
        self.value["metadata"]["namespace"] = namespace.into();
        let spec = &mut self.value["spec"];
        let mut references = vec!["/environment".to_owned(), "/package/packageref".to_owned()];
        for list in ["secrets", "configmaps"] {
            let count = spec[list].as_array().map_or(0, Vec::len);
            references.extend((0..count).map(|index| format!("/{list}/{index}")));
        }
        if self.kind.kind == KubernetesWatchTrigger::KIND.kind {
            references.push(String::new());
        }
        for reference in references {
            if let Some(field) = spec.pointer_mut(&format!("{reference}/namespace"))
                && (moved || *field == "")
            {
                *field = namespace.into();
            }
        }
    }
}

impl Specs {
    /// Puts objects without a namespace, or all of them with `force`, into `namespace`, together with
    /// their references.
    pub fn place(&mut self, namespace: &str, force: bool) {
        namespace.clone_into(&mut self.default_namespace);
        self.objects.iter_mut().for_each(|object| object.place(namespace, force));
    }

    /// The parent of the spec folder, where archives' patterns start.
    pub fn root(&self) -> PathBuf {
        match self.dir.parent().filter(|_| self.dir.file_name().is_some()) {
            Some(parent) if parent.as_os_str().is_empty() => PathBuf::from("."),
            Some(parent) => parent.to_owned(),
            None => self.dir.join(".."),
        }
    }

    /// The only namespaces that applying reads or writes. An empty folder has the default one.
    pub fn namespaces(&self) -> BTreeSet<String> {
        if self.objects.is_empty() {
            return BTreeSet::from([self.default_namespace.clone()]);
        }
        self.objects.iter().map(|object| object.key().namespace).collect()
    }

    pub fn uid(&self) -> Option<&str> {
        self.deployment.as_ref().map(|config| config.uid.as_str()).filter(|uid| !uid.is_empty())
    }

    /// The first object of that kind and name, in any namespace.
    pub fn find(&self, kind: &str, name: &str) -> Option<&SpecObject> {
        self.objects
            .iter()
            .find(|object| object.kind.kind == kind && object.value["metadata"]["name"] == name)
    }
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
