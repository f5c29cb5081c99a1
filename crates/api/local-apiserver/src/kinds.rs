//! The kinds that are served.

use std::fmt;
use std::sync::LazyLock;

use meitner_resources::GROUP;

use crate::shape::{self, Shape};

#[derive(Clone, Copy)]
pub(crate) enum Category {
    Core(Shape),
    Fission,
    /// Always empty. Clients list these to look for a cluster installation.
    Absent,
}

pub(crate) struct Kind {
    pub group: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
    pub short_names: &'static [&'static str],
    pub namespaced: bool,
    pub category: Category,
    /// Selectable besides the name and namespace.
    fields: &'static [&'static str],
}

const fn core(
    name: &'static str,
    plural: &'static str,
    short: &'static [&'static str],
    category: Category,
) -> Kind {
    Kind { group: "", name, plural, short_names: short, namespaced: true, category, fields: &[] }
}

pub(crate) static NAMESPACES: Kind = Kind {
    namespaced: false,
    fields: &["status.phase"],
    ..core("Namespace", "namespaces", &["ns"], Category::Core(shape::NAMESPACE))
};
pub(crate) static SECRETS: Kind =
    Kind { fields: &["type"], ..core("Secret", "secrets", &[], Category::Core(shape::SECRET)) };
pub(crate) static CONFIG_MAPS: Kind =
    core("ConfigMap", "configmaps", &["cm"], Category::Core(shape::CONFIG_MAP));
pub(crate) static EVENTS: Kind = Kind {
    fields: &[
        "involvedObject.apiVersion",
        "involvedObject.kind",
        "involvedObject.namespace",
        "involvedObject.name",
        "involvedObject.uid",
        "reason",
        "type",
    ],
    ..core("Event", "events", &["ev"], Category::Core(shape::EVENT))
};
static PODS: Kind = Kind { fields: &["status.phase"], ..core("Pod", "pods", &["po"], Category::Absent) };
static SERVICES: Kind = core("Service", "services", &["svc"], Category::Absent);

static FISSION: LazyLock<Vec<Kind>> = LazyLock::new(|| {
    let row = |kind: &meitner_resources::Kind| Kind {
        group: GROUP,
        namespaced: kind.namespaced,
        ..core(kind.kind, kind.plural, kind.short_names, Category::Fission)
    };
    meitner_resources::KINDS.iter().map(row).collect()
});

pub(crate) fn all() -> impl Iterator<Item = &'static Kind> {
    [&NAMESPACES, &SECRETS, &CONFIG_MAPS, &EVENTS, &PODS, &SERVICES].into_iter().chain(FISSION.iter())
}

pub(crate) fn namespaced() -> impl Iterator<Item = &'static Kind> {
    all().filter(|kind| kind.namespaced && !matches!(kind.category, Category::Absent))
}

pub(crate) fn find(group: &str, plural: &str) -> Option<&'static Kind> {
    all().find(|kind| kind.group == group && kind.plural == plural)
}

impl Kind {
    pub fn api_version(&self) -> &'static str {
        if self.is_fission() { meitner_resources::API_VERSION } else { "v1" }
    }

    /// These have a generation and a status subresource.
    pub fn is_fission(&self) -> bool {
        matches!(self.category, Category::Fission)
    }

    pub fn selectable_fields(&self) -> impl Iterator<Item = &'static str> + use<> {
        ["metadata.name", "metadata.namespace"].into_iter().chain(self.fields.iter().copied())
    }
}

impl PartialEq for Kind {
    fn eq(&self, other: &Self) -> bool {
        self.plural == other.plural
    }
}

/// As Kubernetes names a resource in messages: `secrets`, `functions.fission.io`.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.group.is_empty() {
            f.write_str(self.plural)
        } else {
            write!(f, "{}.{}", self.plural, self.group)
        }
    }
}
