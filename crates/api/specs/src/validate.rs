//! Checks of a folder that need no server.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use meitner_resources::schema::nearest;
use meitner_resources::{FunctionRef, HttpTrigger};

use crate::folder::text;
use crate::{Diagnostic, Key, SpecObject, Specs};

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub errors: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
}

impl Specs {
    /// Call [`Specs::place`] first, so that references are looked up where they will be.
    pub fn validate<T, E: Display>(&self, parse_cron: impl Fn(&str) -> Result<T, E>) -> Report {
        let mut report = Report { errors: self.repeats(), warnings: self.warnings.clone() };
        for object in &self.objects {
            check_fields(object, &mut report);
            if let Some(Err(error)) = object.value["spec"]["cron"].as_str().map(&parse_cron) {
                report.errors.push(object.problem("spec.cron", error.to_string()));
            }
        }
        self.check_references(&mut report);
        self.check_archives(&mut report);
        self.check_routes(&mut report);
        report
    }

    pub(crate) fn repeats(&self) -> Vec<Diagnostic> {
        let objects = self.objects.iter().map(|object| (object.key().to_string(), &object.origin));
        let archives =
            self.archives.iter().map(|spec| (format!("ArchiveUploadSpec {}", spec.name), &spec.origin));
        let mut seen = BTreeMap::new();
        let repeated = objects.chain(archives).filter_map(|(what, origin)| {
            let first = seen.insert(what.clone(), origin)?;
            Some(origin.problem("", format!("{what} is also in {}; remove or rename one", first.place())))
        });
        repeated.collect()
    }

    fn check_references(&self, report: &mut Report) {
        let keys: BTreeSet<Key> = self.objects.iter().map(SpecObject::key).collect();
        let mut used = BTreeSet::new();
        for object in &self.objects {
            for (field, key) in references(object) {
                if !keys.contains(&key) {
                    let peers =
                        keys.iter().filter(|peer| peer.kind == key.kind && peer.namespace == key.namespace);
                    let cure = nearest(&key.name, peers.map(|peer| peer.name.as_str()))
                        .map_or_else(|| "add it".to_owned(), |name| format!("did you mean {name}?"));
                    // Environments are often shared, and so made elsewhere.
                    let list =
                        if key.kind == "Environment" { &mut report.warnings } else { &mut report.errors };
                    list.push(object.problem(field, format!("{key} is not in the specs; {cure}")));
                }
                used.insert(key);
            }
        }
        let unused = self
            .objects
            .iter()
            .filter(|object| object.kind.kind == "Package" && !used.contains(&object.key()));
        report.warnings.extend(unused.map(|package| package.problem("", "no Function in the specs uses it")));
    }

    fn check_archives(&self, report: &mut Report) {
        let mut used = BTreeSet::new();
        for object in &self.objects {
            for (field, name) in object.archive_names() {
                used.insert(name);
                report.errors.extend(self.archive(object, field, name).err());
            }
        }
        for archive in &self.archives {
            let mut refuse = |message: &str| {
                report.errors.push(
                    archive.origin.problem("", format!("ArchiveUploadSpec {}: {message}", archive.name)),
                );
            };
            if !used.contains(archive.name.as_str()) {
                refuse(&format!(
                    "no Package uses it; remove it, or give a Package the url {}",
                    archive.url()
                ));
            }
            if archive.include.is_empty() {
                refuse("include is empty; list the files or patterns to pack");
            }
        }
    }

    pub(crate) fn archive(
        &self,
        user: &SpecObject,
        field: &str,
        name: &str,
    ) -> Result<&crate::ArchiveSpec, Diagnostic> {
        self.archives.iter().find(|archive| archive.name == name).ok_or_else(|| {
            user.problem(
                &format!("spec.{field}.url"),
                format!("no ArchiveUploadSpec is named {name:?}; add one"),
            )
        })
    }

    fn check_routes(&self, report: &mut Report) {
        let mut seen = BTreeMap::new();
        for object in self.objects.iter().filter(|object| object.kind.kind == HttpTrigger::KIND.kind) {
            let Ok(route) = HttpTrigger::from_json(object.value.clone()) else { continue };
            let shape = (route.spec.host.clone(), route.prefix().is_some(), route.path().to_owned());
            if let Some(first) =
                seen.insert((object.key().namespace, shape, route.methods().join(",")), object)
            {
                let message =
                    format!("has the path, host and methods of {}; change or remove one", first.key());
                report.errors.push(object.problem("", message));
            }
        }
    }
}

fn check_fields(object: &SpecObject, report: &mut Report) {
    let (violations, warnings) = match object.kind.review(object.value.clone()) {
        Ok(review) => (review.violations, review.warnings),
        Err(violation) => (vec![violation], Vec::new()),
    };
    report.errors.extend(violations.into_iter().map(|found| object.problem(&found.field, found.message)));
    report.warnings.extend(warnings.into_iter().map(|found| object.problem(&found.field, found.message)));
}

/// The objects that `object` names, each with the field that does.
fn references(object: &SpecObject) -> Vec<(&'static str, Key)> {
    let spec = &object.value["spec"];
    let functions = FunctionRef::from_json(spec["functionref"].clone()).unwrap_or_default();
    let mut named: Vec<_> =
        functions.names().into_iter().map(|name| ("spec.functionref", "Function", name)).collect();
    if spec["InvokeStrategy"]["ExecutionStrategy"]["ExecutorType"] != "container" {
        named.push(("spec.environment.name", "Environment", text(&spec["environment"]["name"])));
        named.push(("spec.package.packageref.name", "Package", text(&spec["package"]["packageref"]["name"])));
    }
    named.retain(|(_, _, name)| !name.is_empty());
    named
        .into_iter()
        .map(|(field, kind, name)| (field, Key { kind, name: name.to_owned(), ..object.key() }))
        .collect()
}
