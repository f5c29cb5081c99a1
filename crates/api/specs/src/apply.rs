//! Carries out spec commands on a server. Each takes specs after [`Specs::place`].

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use meitner_api_client::ApiClient;
use meitner_resources::{Archive, CanaryConfig};
use serde_json::Value;

use crate::folder::text;
use crate::pack::{LoneFile, Packed, pack};
use crate::plan::{self, Action, Change, Existing};
use crate::{BoxError, Diagnostic, Error, Key, SPEC_KINDS, SpecObject, Specs, requests};

/// Controllers write to objects all the time, so an update may lose a race more than once.
const UPDATE_ATTEMPTS: usize = 10;

/// Stores archives of 256 KiB and more.
pub trait Uploader {
    /// Returns the URL that a Package in `namespace` names the archive by.
    fn upload(&self, namespace: &str, archive: &Packed) -> impl Future<Output = Result<String, BoxError>>;

    /// Whether `url` names an archive that the store of `namespace` has now.
    fn holds(&self, namespace: &str, url: &str) -> impl Future<Output = Result<bool, BoxError>>;
}

#[derive(Clone, Debug, Default)]
pub struct ApplyOptions {
    /// Delete what the folder owns but no longer describes.
    pub delete: bool,
    /// Take over objects that the folder describes but does not own.
    pub allow_conflicts: bool,
    /// Only read, and report the changes that would be made.
    pub dry_run: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Applied {
    /// In the order in which they were made. Empty if everything was up to date.
    pub changes: Vec<Change>,
    pub warnings: Vec<Diagnostic>,
}

/// Makes the server match the specs. It does not call [`Specs::validate`]. Archives are packed and
/// ownership is checked before the first write.
pub async fn apply(
    client: &ApiClient,
    specs: &Specs,
    options: &ApplyOptions,
    uploader: &impl Uploader,
) -> Result<Applied, Error> {
    if options.delete && specs.uid().is_none() {
        return Err(Error::NoOwner(specs.dir.clone()));
    }
    let mut warnings = Vec::new();
    let packed = pack_archives(specs, &mut warnings)?;
    let existing = requests::list(client, SPEC_KINDS, specs.namespaces()).await?;
    let mut urls = uploaded_before(specs, &packed, &existing, uploader).await?;
    let (mut resolved, missing) = resolve(specs, &packed, &urls);
    let mut changes = plan::plan(&resolved, &existing, options)?;
    if changes.iter().any(|change| change.action == Action::Delete) {
        Error::unless_empty(specs.suspect_documents.clone())?;
    }
    warnings.extend(plan::unused_deployments(&resolved, &existing));
    warnings.extend(missing_secrets_and_configmaps(client, specs).await);
    if options.dry_run {
        return Ok(Applied { changes, warnings });
    }
    if !missing.is_empty() {
        for (place, (name, archive)) in missing {
            let url = uploader.upload(&place.0, archive).await;
            urls.insert(place, url.map_err(|error| Error::Upload { archive: name.to_owned(), error })?);
        }
        resolved = resolve(specs, &packed, &urls).0;
        changes = plan::plan(&resolved, &existing, options)?;
    }
    make_all(client, &resolved, &changes, options).await?;
    Ok(Applied { changes, warnings })
}

/// Deletes the objects that the folder describes and owns; with `all_owned`, also those that it no
/// longer describes. One that it describes but does not own stays, with a warning.
pub async fn destroy(client: &ApiClient, specs: &Specs, all_owned: bool) -> Result<Applied, Error> {
    if specs.uid().is_none() {
        return Err(Error::NoOwner(specs.dir.clone()));
    }
    let existing = requests::list(client, SPEC_KINDS, specs.namespaces()).await?;
    let described: BTreeSet<Key> = specs.objects.iter().map(SpecObject::key).collect();
    let changes = plan::deletions(specs, &existing, |key| all_owned || described.contains(key));
    make_all(client, specs, &changes, &ApplyOptions::default()).await?;
    let is_foreign =
        |object: &&SpecObject| existing.get(&object.key()).is_some_and(|found| !plan::owns(specs, found));
    let kept = specs.objects.iter().filter(is_foreign);
    let warnings =
        kept.map(|object| object.problem("", "was kept, because this folder did not create it")).collect();
    Ok(Applied { changes, warnings })
}

/// The objects in `namespaces` that carry the deployment `uid`, CanaryConfigs too.
pub async fn list(client: &ApiClient, uid: &str, namespaces: BTreeSet<String>) -> Result<Existing, Error> {
    let mut found = requests::list(client, &[SPEC_KINDS, &[CanaryConfig::KIND]].concat(), namespaces).await?;
    found.retain(|_, object| plan::owner(object) == Some(uid));
    Ok(found)
}

async fn make_all(
    client: &ApiClient,
    specs: &Specs,
    changes: &[Change],
    options: &ApplyOptions,
) -> Result<(), Error> {
    for (done, change) in changes.iter().enumerate() {
        match make(client, specs, change.clone(), options).await {
            Err(cause) if done > 0 => {
                return Err(Error::Interrupted { cause: Box::new(cause), done, planned: changes.len() });
            }
            other => other?,
        }
    }
    Ok(())
}

async fn make(
    client: &ApiClient,
    specs: &Specs,
    mut change: Change,
    options: &ApplyOptions,
) -> Result<(), Error> {
    for _ in 1..UPDATE_ATTEMPTS {
        match requests::make(client, &change).await {
            Err(error @ Error::Api { code: Some(409), .. }) if change.action != Action::Delete => {
                let desired = specs.objects.iter().find(|object| object.key() == change.key).ok_or(error)?;
                match plan::change(
                    specs,
                    desired,
                    requests::get(client, &change.key).await?.as_ref(),
                    options,
                )? {
                    Some(fresh) => change = fresh,
                    None => return Ok(()),
                }
            }
            other => return other,
        }
    }
    requests::make(client, &change).await
}

fn pack_archives<'a>(
    specs: &'a Specs,
    warnings: &mut Vec<Diagnostic>,
) -> Result<BTreeMap<&'a str, Packed>, Error> {
    let mut packed = BTreeMap::new();
    for object in &specs.objects {
        for (field, name) in object.archive_names() {
            if packed.contains_key(name) {
                continue;
            }
            let spec = specs.archive(object, field, name)?;
            let problem =
                |message| spec.origin.problem("include", format!("ArchiveUploadSpec {name}: {message}"));
            let root = if spec.root_dir.is_empty() { specs.root() } else { PathBuf::from(&spec.root_dir) };
            let archive = pack(&root, &spec.include, &spec.exclude, LoneFile::Raw)
                .map_err(|error| problem(error.to_string()))?;
            warnings.extend(
                archive.unmatched.iter().map(|pattern| problem(format!("{pattern:?} matches no file"))),
            );
            packed.insert(name, archive);
        }
    }
    Ok(packed)
}

/// A namespace and a SHA-256: a tenant cannot use another's upload.
type Place = (String, String);

/// The URLs of the large archives that the folder's Packages name already, and that the store still has.
async fn uploaded_before(
    specs: &Specs,
    packed: &BTreeMap<&str, Packed>,
    existing: &Existing,
    uploader: &impl Uploader,
) -> Result<BTreeMap<Place, String>, Error> {
    let mut urls = BTreeMap::new();
    let wanted = resolve(specs, packed, &urls).1;
    for (key, object) in existing.iter().filter(|(_, object)| plan::owner(object) == specs.uid()) {
        for archive in ["source", "deployment"].map(|field| &object["spec"][field]) {
            let place = (key.namespace.clone(), text(&archive["checksum"]["sum"]).to_owned());
            let Some((name, _)) = wanted.get(&place).filter(|_| !urls.contains_key(&place)) else { continue };
            let url = text(&archive["url"]);
            let is_held = uploader.holds(&key.namespace, url).await;
            if is_held.map_err(|error| Error::Upload { archive: (*name).to_owned(), error })? {
                urls.insert(place, url.to_owned());
            }
        }
    }
    Ok(urls)
}

/// The specs with real archives for `archive://` names, and the archives that have yet to be uploaded.
fn resolve<'a>(
    specs: &Specs,
    packed: &'a BTreeMap<&'a str, Packed>,
    urls: &BTreeMap<Place, String>,
) -> (Specs, BTreeMap<Place, (&'a str, &'a Packed)>) {
    let (mut resolved, mut missing) = (specs.clone(), BTreeMap::new());
    for (object, target) in specs.objects.iter().zip(&mut resolved.objects) {
        for (field, name) in object.archive_names() {
            let Some((name, archive)) = packed.get_key_value(name) else { continue };
            let place = (object.key().namespace, archive.sha256.clone());
            let known: Option<Archive> =
                archive.literal().or_else(|| urls.get(&place).map(|url| archive.at_url(url)));
            match known {
                Some(known) => target.value["spec"][field] = known.to_json(),
                None => drop(missing.insert(place, (*name, archive))),
            }
        }
    }
    (resolved, missing)
}

async fn missing_secrets_and_configmaps(client: &ApiClient, specs: &Specs) -> Vec<Diagnostic> {
    let mut warnings = Vec::new();
    for object in &specs.objects {
        for (field, kind) in [("secrets", "Secret"), ("configmaps", "ConfigMap")] {
            for reference in object.value["spec"].get(field).and_then(Value::as_array).into_iter().flatten() {
                let key = Key { kind, name: text(&reference["name"]).to_owned(), ..object.key() };
                // Applying needs no right to read Secrets, so a refusal is ignored.
                if matches!(requests::get(client, &key).await, Ok(None)) {
                    warnings.push(
                        object.problem(&format!("spec.{field}"), format!("{key} does not exist; create it")),
                    );
                }
            }
        }
    }
    warnings
}
