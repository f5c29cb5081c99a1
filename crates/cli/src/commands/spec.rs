//! `meitner spec`

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Command;
use meitner_resources::{Environment, Function, HttpTrigger, Kind, Package};
use meitner_specs::{
    Applied, ApplyOptions, BoxError, Diagnostic, Specs, Uploader,
    pack::Packed,
    plan::{Action, Change},
};
use meitner_triggers::cron::Schedule;
use serde_json::Value;

use super::archive::{is_stored, upload};
use crate::{
    api,
    flags::{Flags, group, output_format, switch, text, verb},
    objects::{Object, no_wait_flag},
    output::{self, printable},
    readiness,
    session::Session,
};

const DEFAULT_FOLDER: &str = "specs";
const MAX_WATCHED_FILES: usize = 200_000;

pub fn command() -> Command {
    let folder = || text("specdir", "The spec folder").default_value(DEFAULT_FOLDER);
    let reading =
        || [folder(), text("specignore", "The file in it that lists files to skip [default: .specignore]")];
    let conflicts =
        || switch("allowconflicts", "Take over objects of the same name that the folder does not own");
    let id = || text("deployid", "The uid that marks the folder's objects").visible_alias("id");
    let moved = || switch("force-namespace", "Take every object to be in the current namespace");
    let apply = [
        conflicts(),
        switch("delete", "Delete what the folder owns but no longer describes"),
        switch("wait", "Wait for builds and functions, and fail if one does"),
        switch("watch", "Apply again whenever a file changes"),
        switch("dry-run", "Only say what would change"),
        no_wait_flag().conflicts_with_all(["wait", "watch"]),
        moved().visible_alias("force"),
        switch("commitlabel", "Label each object with the git state of its file"),
        text("validation", "`false` skips validation"),
    ];
    group("spec", &["specs"], "Applications as folders of YAML files").subcommands([
        verb("init", "Start a spec folder", [folder(), id(), text("name", "The application's name")]),
        verb("validate", "Check the folder", reading()).arg(conflicts().hide(true)),
        verb("apply", "Make the server match the folder", reading()).args(apply),
        verb("list", "List the objects that the folder owns", reading()).args([
            id(),
            moved(),
            switch("all-namespaces", "In every namespace").short('A'),
            output_format(),
        ]),
        verb("destroy", "Delete the objects that the folder describes and owns", reading())
            .args([switch("force", "Also those that it no longer describes"), moved()]),
    ])
}

pub async fn run(verb: &str, session: &Session<'_>) -> Result<()> {
    let flags = session.flags;
    match verb {
        "init" => {
            let (name, uid) = (flags.get::<String>("name"), flags.get::<String>("deployid"));
            meitner_specs::init(&folder(flags), name.as_deref(), uid.as_deref())?;
            say!("Created spec directory '{}'", folder(flags).display());
        }
        "validate" => {
            // Checking files needs no server.
            validate(&read(flags, &session.namespace().await.unwrap_or_else(|_| "default".to_owned()))?)?;
            say!("Validation Successful");
        }
        "apply" if flags.is_on("watch") && !flags.is_on("dry-run") => watch(session).await?,
        "apply" => apply(session).await?,
        "list" => list(session).await?,
        _ => destroy(session).await?,
    }
    Ok(())
}

async fn destroy(session: &Session<'_>) -> Result<()> {
    let (flags, namespace) = (session.flags, session.namespace().await?);
    let specs = read(flags, &namespace)?;
    ensure!(
        flags.text("namespace").is_empty() || specs.namespaces().contains(&namespace),
        "nothing was deleted: the specs name namespace {}, not {namespace}. Add --force-namespace to delete their \
         objects in {namespace}, or leave out -n",
        printable(&Vec::from_iter(specs.namespaces()).join(", "))
    );
    let applied = meitner_specs::destroy(&session.api().await?.client, &specs, flags.is_on("force")).await?;
    report(&applied, "Nothing to delete.", "");
    Ok(())
}

fn folder(flags: Flags) -> PathBuf {
    flags.get::<String>("specdir").unwrap_or_else(|| DEFAULT_FOLDER.to_owned()).into()
}

fn read(flags: Flags, namespace: &str) -> Result<Specs> {
    let mut specs = Specs::read(&folder(flags), flags.get::<String>("specignore").as_deref())?;
    specs.place(namespace, flags.is_on("force-namespace"));
    Ok(specs)
}

/// What a create command does with `--spec` and `--dry`.
pub fn write(flags: Flags, documents: &[Value]) -> Result<()> {
    if flags.is_on("dry") {
        say!("---\n{}", meitner_specs::to_yaml(documents)?.trim_end());
    } else {
        say!("Saved to {}", meitner_specs::save(&folder(flags), documents)?.display());
    }
    Ok(())
}

pub fn find_package(flags: Flags, name: &str) -> Result<Package> {
    let specs = Specs::read(&folder(flags), None)?;
    let found = specs.find(Package::KIND.kind, name);
    let found = found.with_context(|| {
        format!("package '{name}' is not in the specs; add it with `meitner pkg create --spec --name {name} --env ENV --src FILES`")
    })?;
    Ok(Package::from_json(found.value.clone())?)
}

fn warn_of(problems: &[Diagnostic]) {
    problems.iter().for_each(|problem| warn!("{problem}"));
}

fn validate(specs: &Specs) -> Result<()> {
    let report = specs.validate(Schedule::parse);
    warn_of(&report.warnings);
    let errors: String = report.errors.iter().map(|error| format!("\n{error}")).collect();
    ensure!(errors.is_empty(), "the specs are not valid:{}", printable(&errors));
    Ok(())
}

impl Uploader for Session<'_> {
    async fn upload(&self, namespace: &str, archive: &Packed) -> Result<String, BoxError> {
        let stored = upload(self.control().await?, namespace, archive.path()).await;
        Ok(stored.map_err(|error| format!("{error:#}"))?.url)
    }

    async fn holds(&self, namespace: &str, url: &str) -> Result<bool, BoxError> {
        Ok(is_stored(self.control().await?, namespace, url).await.map_err(|error| format!("{error:#}"))?)
    }
}

async fn apply(session: &Session<'_>) -> Result<()> {
    let flags = session.flags;
    let mut specs = read(flags, &session.namespace().await?)?;
    if flags.text("validation") == "false" {
        warn_of(&specs.warnings)
    } else {
        validate(&specs)?
    }
    if flags.is_on("commitlabel") {
        for object in &mut specs.objects {
            object.value["metadata"]["labels"]["commit"] = git_state(&object.origin.file)?.into();
        }
    }
    let dry_run = flags.is_on("dry-run");
    let options = ApplyOptions {
        delete: flags.is_on("delete"),
        allow_conflicts: flags.is_on("allowconflicts"),
        dry_run,
    };
    let applied = meitner_specs::apply(&session.api().await?.client, &specs, &options, session).await?;
    report(&applied, "Everything up to date.", if dry_run { "would be " } else { "" });
    if dry_run {
        return Ok(());
    }
    for namespace in specs.namespaces() {
        if !readiness::is_served(session, &namespace).await? || flags.is_on("no-wait") {
            continue;
        }
        if flags.is_on("wait") || flags.is_on("watch") {
            wait_for::<Package>(session, &specs, &namespace).await?;
            wait_for_functions(session, &specs, &namespace, &applied).await?;
            wait_for::<HttpTrigger>(session, &specs, &namespace).await?;
        } else if let Err(error) = wait_for::<HttpTrigger>(session, &specs, &namespace).await {
            warn!("{error:#}");
        }
    }
    Ok(())
}

async fn wait_for<K: Object>(session: &Session<'_>, specs: &Specs, namespace: &str) -> Result<()> {
    for name in names::<K>(specs, namespace) {
        readiness::wait_for_ready_condition::<K>(session, namespace, &name).await?;
    }
    Ok(())
}

fn names<K: Object>(specs: &Specs, namespace: &str) -> Vec<String> {
    let keys = specs.objects.iter().map(|object| object.key());
    keys.filter(|key| key.kind == K::KIND.kind && key.namespace == namespace).map(|key| key.name).collect()
}

/// Only a load shows that new code works. Functions that the apply left alone are not started for it.
async fn wait_for_functions(
    session: &Session<'_>,
    specs: &Specs,
    namespace: &str,
    applied: &Applied,
) -> Result<()> {
    let changed = |kind: &Kind, name: &str| {
        let mut keys = applied.changes.iter().map(|change| &change.key);
        keys.any(|key| key.kind == kind.kind && key.namespace == namespace && key.name == name)
    };
    for name in names::<Function>(specs, namespace) {
        let function: Function =
            session.api().await?.get(&api::object(&Function::KIND, namespace, &name)).await?;
        if changed(&Function::KIND, &name)
            || changed(&Package::KIND, function.package_name())
            || changed(&Environment::KIND, function.environment_name())
        {
            readiness::wait_until_ready(session, &function).await?;
        } else {
            readiness::wait_for_ready_condition::<Function>(session, namespace, &name).await?;
        }
    }
    Ok(())
}

fn report(applied: &Applied, if_none: &str, would: &str) {
    warn_of(&applied.warnings);
    if applied.changes.is_empty() {
        say!("{if_none}");
    }
    for kind in meitner_specs::SPEC_KINDS {
        for action in [Action::Create, Action::Update, Action::Delete] {
            let is_this = |change: &&Change| change.key.kind == kind.kind && change.action == action;
            let mut by_place = BTreeMap::<String, Vec<&str>>::new();
            for Change { key, .. } in applied.changes.iter().filter(is_this) {
                let place = (action == Action::Delete).then(|| format!(" (namespace {})", key.namespace));
                by_place.entry(place.unwrap_or_default()).or_default().push(&key.name);
            }
            for (place, names) in by_place {
                let noun = if names.len() == 1 { kind.singular() } else { kind.plural.to_owned() };
                say!("{} {noun} {would}{}: {}{place}", names.len(), action.past_tense(), names.join(", "));
            }
        }
    }
}

async fn list(session: &Session<'_>) -> Result<()> {
    let (flags, namespace) = (session.flags, session.namespace().await?);
    let (uid, mut namespaces) = match flags.get::<String>("deployid") {
        Some(uid) => (uid, [namespace].into()),
        None => {
            let specs = read(flags, &namespace)?;
            let uid = specs.uid().ok_or_else(|| meitner_specs::Error::NoOwner(folder(session.flags)))?;
            (uid.to_owned(), specs.namespaces())
        }
    };
    if flags.is_on("all-namespaces") {
        namespaces.extend(super::tenant::names(session).await?);
    }
    let owned = meitner_specs::list(&session.api().await?.client, &uid, namespaces).await?;
    if !output::structured(&flags.text("output"), &owned.values().collect::<Vec<_>>())? {
        let row = |(key, object): (&meitner_specs::Key, &Value)| {
            let state = readiness::summary(&readiness::condition(object, "Ready").unwrap_or_default());
            vec![key.kind.to_owned(), key.name.clone(), state, key.namespace.clone()]
        };
        output::table(&["KIND", "NAME", "READY", "NAMESPACE"], owned.iter().map(row));
    }
    Ok(())
}

/// A failure is shown and the watch goes on, since the next edit may cure it.
async fn watch(session: &Session<'_>) -> Result<()> {
    let root = Specs::read(&folder(session.flags), None)?.root();
    let mut applied = None;
    loop {
        let seen = Some(fingerprint(&root));
        tokio::time::sleep(Duration::from_millis(300)).await;
        if seen != applied && seen == Some(fingerprint(&root)) {
            applied = seen;
            if let Err(error) = apply(session).await {
                eprintln!("Error: {error:#}");
            }
            say!("Watching files for changes...");
        }
    }
}

fn fingerprint(root: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    // Output that is redirected into the project would set off one apply after another.
    let identity = |file: &std::fs::Metadata| (file.dev(), file.ino());
    let own_output =
        ["/dev/stdout", "/dev/stderr"].map(|path| std::fs::metadata(path).ok().as_ref().map(identity));
    let (mut folders, mut left) = (vec![root.join(".")], MAX_WATCHED_FILES);
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir().into_iter().flatten().flatten().take(left) {
            left = left.saturating_sub(1);
            let name = entry.file_name().to_string_lossy().into_owned();
            match entry.metadata() {
                _ if name == ".git" || name.starts_with(".#") || name.ends_with('~') => {}
                Ok(metadata) if own_output.contains(&Some(identity(&metadata))) => {}
                Ok(metadata) if metadata.is_dir() => folders.push(entry.path()),
                Ok(metadata) => (entry.path(), metadata.len(), metadata.modified().ok()).hash(&mut hasher),
                Err(_) => {}
            }
        }
    }
    hasher.finish()
}

fn git_state(file: &Path) -> Result<String> {
    let git = |arguments: &[&str]| {
        let mut git = std::process::Command::new("git");
        let output =
            git.args(arguments).current_dir(file.parent().unwrap_or(Path::new("."))).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    };
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let status = git(&["status", "--porcelain", "--", &name])
        .context("--commitlabel needs git, and specs in a repository")?;
    let head = git(&["rev-parse", "--short=7", "HEAD"]).unwrap_or_default();
    Ok(match status.as_bytes() {
        [] => head.trim().to_owned(),
        [b'?', ..] => "untracked".to_owned(),
        [b'A', ..] => "staged".to_owned(),
        [_, b' ', ..] => format!("{}-staged", head.trim()),
        _ => format!("{}-unstaged", head.trim()),
    })
}
