//! From a function and what it names to what its instances must hold, or to why there can be none.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use meitner_backend::{Claim, Code, Files, Problem, Reason, RevisionId, Template};
use meitner_resources::{BuildStatus, Environment, ExecutorType, Function, ObjectRef, Package, Violation};
use ring::digest::{Context, SHA256};

use crate::{
    catalog::{Catalog, Objects},
    queue::FEED_LAG,
};

/// Seconds without a cold start after which a pool goes to zero. On an Environment or its Namespace.
pub const POOL_IDLE_ANNOTATION: &str = "meitner/pool-idle-timeout";
const FIRST_LIST: Duration = Duration::from_secs(15);

pub struct Revision {
    pub function: Arc<Function>,
    pub key: String,
    /// `None` for a `container` function.
    pub program: Option<Program>,
    secrets: Files,
    config_maps: Files,
}

pub struct Program {
    pub template: Template,
    /// The version of the Package whose `deployment` runs.
    pub package: Arc<Package>,
    archive_key: String,
}

impl Revision {
    pub fn claim(&self, code: Code) -> Claim {
        let (secrets, config_maps) = (self.secrets.clone(), self.config_maps.clone());
        Claim { function: Arc::clone(&self.function), key: self.key.clone(), code, secrets, config_maps }
    }

    pub fn id(&self) -> RevisionId {
        RevisionId {
            function: self.function.metadata.name.clone().unwrap_or_default(),
            function_uid: self.function.metadata.uid.clone().unwrap_or_default(),
            claim_key: self.key.clone(),
        }
    }

    pub fn has_code_of(&self, other: &Self) -> bool {
        let [mine, theirs] =
            [self, other].map(|revision| revision.program.as_ref().map(|it| &it.archive_key));
        mine == theirs
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub problem: Problem,
    pub kind: ObstacleKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObstacleKind {
    Certain,
    /// The object may be on its way through another feed.
    Missing,
    /// Nothing is known yet, so nothing that runs is stopped for it.
    NotListed,
}

impl ObstacleKind {
    /// How long calls wait before they are refused.
    pub fn grace(self) -> Duration {
        match self {
            Self::Certain => Duration::ZERO,
            Self::Missing => FEED_LAG,
            Self::NotListed => FIRST_LIST,
        }
    }
}

impl From<Problem> for Obstacle {
    fn from(problem: Problem) -> Self {
        Self { problem, kind: ObstacleKind::Certain }
    }
}

pub fn undecodable(kind: &str, name: &str, error: &str) -> Problem {
    Problem::new(Reason::Undecodable, format!("{kind} {name:?} cannot be read: {error}; correct it"))
}

pub fn valid(violations: &[Violation]) -> Result<(), Problem> {
    if violations.is_empty() {
        Ok(())
    } else {
        Err(Problem::new(Reason::Invalid, Violation::join(violations)))
    }
}

/// `template` is that of the function's Environment, if that exists. `earlier` supplies the last good build.
pub fn resolve(
    function: &Arc<Function>,
    catalog: &Catalog,
    template: Option<&Result<Template, Problem>>,
    has_cluster: bool,
    earlier: Option<&Revision>,
) -> Result<Revision, Obstacle> {
    valid(&function.validate())?;
    let program = match function.executor_type() {
        ExecutorType::Container if has_cluster => None,
        ExecutorType::Container => {
            let message = "executor type \"container\" needs a Kubernetes cluster; \
                           on one machine use \"poolmgr\" or \"newdeploy\"";
            return Err(Problem::new(Reason::NeedsCluster, message).into());
        }
        _ => Some(program(function, catalog, template, earlier.and_then(|it| it.program.as_ref()))?),
    };
    let secrets = files("Secret", &function.spec.secrets, &catalog.secrets, |secret| {
        secret.data.iter().flatten().map(|(key, value)| (key, value.0.as_slice())).collect()
    })?;
    let config_maps = files("ConfigMap", &function.spec.configmaps, &catalog.config_maps, |map| {
        let text = map.data.iter().flatten().map(|(key, value)| (key, value.as_bytes()));
        text.chain(map.binary_data.iter().flatten().map(|(key, value)| (key, value.0.as_slice()))).collect()
    })?;

    // The key ends up in labels; the UID keeps it from being looked up in a table of likely secrets.
    let mut key = Key::new();
    key.add(function.metadata.uid.as_deref().unwrap_or_default()).add(function.entry_point());
    if let Some(program) = &program {
        key.add(&program.template.key).add(&program.archive_key);
    }
    // A pod has its pool's limits, or its Deployment's, which replaces it.
    for (name, limit) in function.spec.resources.limits.iter().filter(|_| !has_cluster) {
        key.add("limit").add(name).add(&limit.0);
    }
    for (kind, files) in [("secret", &secrets), ("config map", &config_maps)] {
        for (object, entries) in files {
            key.add(kind).add(object).add(entries.len().to_string());
            for (name, content) in entries {
                key.add(name).add(content);
            }
        }
    }
    Ok(Revision { function: Arc::clone(function), key: key.finish(), program, secrets, config_maps })
}

fn program(
    function: &Function,
    catalog: &Catalog,
    template: Option<&Result<Template, Problem>>,
    earlier: Option<&Program>,
) -> Result<Program, Obstacle> {
    let environment = function.environment_name();
    let template = template.ok_or_else(|| missing("Environment", environment))?.clone();
    let template = template.map_err(|problem| of_environment(environment, &problem))?;
    let latest = find("Package", function.package_name(), &catalog.packages)?;
    valid(&latest.validate()).map_err(|problem| {
        Problem::new(Reason::PackageInvalid, format!("Package {:?}: {problem}", function.package_name()))
    })?;
    let earlier = earlier.filter(|earlier| earlier.package.metadata.uid == latest.metadata.uid);
    let package = match earlier {
        _ if !latest.spec.deployment.is_empty() => latest,
        // Applying a spec folder replaces the whole spec, the built archive too.
        Some(earlier) if !latest.spec.source.is_empty() => &earlier.package,
        _ => return Err(unbuilt(latest).into()),
    };
    let archive_key = match earlier {
        Some(earlier) if earlier.package.spec.deployment == package.spec.deployment => {
            earlier.archive_key.clone()
        }
        _ => {
            let (archive, mut key) = (&package.spec.deployment, Key::new());
            key.add(&archive.literal).add(&archive.url).add(archive.checksum.sum.to_ascii_lowercase());
            if let Some(oci) = &archive.oci {
                key.add(&oci.image).add(&oci.digest).add(&oci.sub_path);
            }
            key.finish()
        }
    };
    Ok(Program { template, package: Arc::clone(package), archive_key })
}

pub fn of_environment(name: &str, problem: &Problem) -> Problem {
    Problem { message: format!("Environment {name:?}: {problem}"), ..problem.clone() }
}

/// Why a Package's source has no build to show for it.
pub fn unbuilt(package: &Package) -> Problem {
    let name = package.name();
    if package.spec.source.is_empty() {
        Problem::new(
            Reason::PackageEmpty,
            format!("Package {name:?} has no archive; give it a source or a deployment"),
        )
    } else if package.build_status() == Some(BuildStatus::Failed) {
        let namespace = package.namespace();
        Problem::new(Reason::PackageBuildFailed, format!("the build of Package {name:?} failed. See its log"))
            .cured_by(format!("meitner pkg info -n {namespace} --name {name}"))
    } else if let Some(why) = package.queued_because() {
        Problem::new(Reason::BuildPending, format!("Package {name:?} has not been built yet: {why}"))
    } else {
        Problem::new(Reason::BuildPending, format!("Package {name:?} has not been built yet"))
    }
}

fn missing(kind: &str, name: &str) -> Obstacle {
    let message = format!("{kind} {name:?} does not exist in this namespace; create it, or name another");
    Obstacle {
        problem: Problem::new(Reason::from(&*format!("{kind}NotFound")), message),
        kind: ObstacleKind::Missing,
    }
}

pub fn find<'a, K>(kind: &str, name: &str, objects: &'a Objects<K>) -> Result<&'a Arc<K>, Obstacle> {
    match objects.get(name) {
        Some(Ok(object)) => Ok(object),
        Some(Err(error)) => Err(undecodable(kind, name, error).into()),
        None if objects.is_loaded() => Err(missing(kind, name)),
        None => {
            let message =
                format!("{kind}s cannot be listed here yet; check the API server and Meitner's rights");
            Err(Obstacle { problem: Problem::new(Reason::NotListed, message), kind: ObstacleKind::NotListed })
        }
    }
}

type Entries<'a> = Vec<(&'a String, &'a [u8])>;

fn files<K>(
    kind: &str,
    references: &[ObjectRef],
    objects: &Objects<K>,
    entries: fn(&K) -> Entries<'_>,
) -> Result<Files, Obstacle> {
    let of_object = |reference: &ObjectRef| {
        let entries = entries(find(kind, &reference.name, objects)?).into_iter();
        Ok((
            reference.name.clone(),
            entries.map(|(key, value)| (key.clone(), value.to_vec().into())).collect(),
        ))
    };
    references.iter().map(of_object).collect()
}

/// The key leaves out what no running instance depends on.
pub fn template(environment: &Arc<Environment>) -> Template {
    let mut spec = environment.spec.clone();
    (spec.poolsize, spec.builder) = Default::default();
    let mut key = Key::new();
    key.add(environment.metadata.uid.as_deref().unwrap_or_default());
    key.add(serde_json::to_vec(&spec).unwrap_or_default());
    let matters = |name: &str| name != POOL_IDLE_ANNOTATION && !name.starts_with("kubectl.kubernetes.io/");
    for marks in [&environment.metadata.labels, &environment.metadata.annotations] {
        let marks: BTreeMap<_, _> = marks.iter().flatten().filter(|(name, _)| matters(name)).collect();
        key.add(serde_json::to_vec(&marks).unwrap_or_default());
    }
    Template { environment: Arc::clone(environment), key: key.finish() }
}

struct Key(Context);

impl Key {
    fn new() -> Self {
        Self(Context::new(&SHA256))
    }

    fn add(&mut self, part: impl AsRef<[u8]>) -> &mut Self {
        self.0.update(&(part.as_ref().len() as u64).to_le_bytes());
        self.0.update(part.as_ref());
        self
    }

    fn finish(self) -> String {
        hex::encode(&self.0.finish().as_ref()[..16])
    }
}

#[cfg(test)]
mod tests;
