//! What all kinds have in common: create, update, get, list, delete and wait.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, Command};
use http::Method;
use meitner_resources::{Kind, ObjectMeta, Violation, check_label, parse_go_duration};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    api::{self, found, status_code},
    dependents,
    flags::{self, Flags, changes, output_format, switch, text, verb},
    output,
    readiness::{self, condition},
    session::Session,
};

pub trait Object: kube::Resource + Clone + PartialEq + Serialize + DeserializeOwned {
    const KIND: &'static Kind;
    /// What messages call it, as Fission's do.
    const NOUN: &'static str;
    const HEADINGS: &'static [&'static str];

    fn row(&self) -> Vec<String>;
    fn violations(&self) -> Vec<Violation>;
    fn notices(&self) -> Vec<String>;

    fn name(&self) -> &str {
        self.meta().name.as_deref().unwrap_or_default()
    }

    fn path(&self) -> String {
        api::object(Self::KIND, self.meta().namespace.as_deref().unwrap_or_default(), self.name())
    }
}

/// Implements [`Object`] from a noun and the columns of `list`.
macro_rules! object {
    ($kind:ident, $noun:literal, |$it:ident| { $($heading:literal => $cell:expr),* $(,)? }) => {
        impl $crate::objects::Object for $kind {
            const KIND: &'static meitner_resources::Kind = &$kind::KIND;
            const NOUN: &'static str = $noun;
            const HEADINGS: &'static [&'static str] = &[$($heading),*];

            fn row(&self) -> Vec<String> {
                let $it = self;
                vec![$($cell.to_string()),*]
            }

            fn violations(&self) -> Vec<meitner_resources::Violation> {
                self.validate()
            }

            fn notices(&self) -> Vec<String> {
                self.warnings().iter().map(ToString::to_string).collect()
            }
        }
    };
}
pub(crate) use object;

pub fn no_wait_flag() -> Arg {
    switch("no-wait", "Return once it is stored, without waiting until it works")
}

pub fn save_flags() -> [Arg; 3] {
    [
        switch("spec", "Write it to ./specs instead of the server"),
        switch("dry", "Print it as YAML instead"),
        no_wait_flag(),
    ]
}

pub fn metadata_flags() -> [Arg; 2] {
    [
        text("labels", "Labels to set, as a=b,c=d; a- removes one"),
        changes("annotation", "An annotation to set or remove"),
    ]
}

pub fn list_command() -> Command {
    verb("list", "List them", [switch("all-namespaces", "In every namespace").short('A'), output_format()])
}

pub fn get_command(name: &'static str) -> Command {
    verb(name, "Show one", [flags::name(), output_format()])
}

pub fn delete_command() -> Command {
    verb("delete", "Delete one", [flags::name(), switch("ignorenotfound", "Succeed if there is none")])
}

pub fn wait_command() -> Command {
    let wanted = text("for", "condition=TYPE or condition=TYPE=STATUS").required(true);
    verb(
        "wait",
        "Wait for a condition",
        [flags::name(), wanted, text("timeout", "How long").default_value("60s")],
    )
}

pub fn random_name() -> String {
    meitner_resources::uuid(fastrand::u128(..).to_be_bytes())
}

/// The name from `--name`, else a random one, in the command's namespace.
pub async fn new_metadata(session: &Session<'_>) -> Result<ObjectMeta> {
    let name = session.flags.get("name").unwrap_or_else(random_name);
    check_label(&name).map_err(anyhow::Error::msg).context("--name")?;
    let mut metadata = named(&name, &session.namespace().await?);
    set_metadata(session.flags, &mut metadata)?;
    Ok(metadata)
}

pub fn named(name: &str, namespace: &str) -> ObjectMeta {
    let namespace = (!namespace.is_empty()).then(|| namespace.to_owned());
    ObjectMeta { name: Some(name.to_owned()), namespace, ..ObjectMeta::default() }
}

fn set_metadata(flags: Flags, metadata: &mut ObjectMeta) -> Result<()> {
    if let Some(labels) = flags.get::<String>("labels") {
        for change in labels.split(',').filter(|change| !change.is_empty()) {
            flags::merge("labels", change, metadata.labels.get_or_insert_default())?;
        }
    }
    if flags.given("annotation") {
        flags.merge("annotation", metadata.annotations.get_or_insert_default())?;
    }
    Ok(())
}

pub fn check<K: Object>(object: &K) -> Result<()> {
    let violations = object.violations();
    ensure!(violations.is_empty(), "{} '{}': {}", K::NOUN, object.name(), Violation::join(&violations));
    Ok(())
}

fn print_notices<K: Object>(object: &K) {
    for notice in object.notices() {
        warn!("{} '{}': {notice}", K::NOUN, object.name());
    }
}

/// Stores a new object and returns the server's form of it.
pub async fn store<K: Object>(session: &Session<'_>, object: &K) -> Result<K> {
    check(object)?;
    print_notices(object);
    let document = serde_json::to_value(object)?;
    let namespace = object.meta().namespace.as_deref().unwrap_or_default();
    let stored =
        session.api().await?.send(Method::POST, &api::collection(K::KIND, namespace), Some(&document)).await;
    let stored = stored.map_err(|error| match status_code(&error) {
        Some(404) => error
            .context(format!("cannot create it; check -n, or have an operator make the namespace with `meitner tenant enable {namespace}`")),
        Some(409) => error.context("cannot create it; use `update`, or another name"),
        _ => error,
    })?;
    say!("{} '{}' created", K::NOUN, object.name());
    Ok(serde_json::from_value(stored)?)
}

/// Stores a new object and waits until it works; with `--spec` or `--dry`, writes it.
pub async fn create<K: Object>(session: &Session<'_>, object: &K) -> Result<()> {
    if session.is_offline() {
        check(object)?;
        return crate::commands::spec::write(session.flags, &[serde_json::to_value(object)?]);
    }
    readiness::wait_if_wanted(session, &store(session, object).await?).await
}

pub async fn fetch<K: Object>(session: &Session<'_>, name: &str) -> Result<K> {
    ensure!(!name.is_empty(), "the {}'s name is empty", K::NOUN);
    let namespace = session.namespace().await?;
    let stored = session.api().await?.get(&api::object(K::KIND, &namespace, name)).await;
    stored.with_context(|| format!("cannot get {} '{name}' in namespace {namespace}", K::NOUN))
}

pub async fn fetch_all<K: Object>(session: &Session<'_>) -> Result<Vec<K>> {
    let namespace =
        if session.flags.is_on("all-namespaces") { String::new() } else { session.namespace().await? };
    session.api().await?.list(K::KIND, &namespace).await
}

/// Reads, changes and writes, again if a controller wrote in between.
pub async fn modify<K: Object>(
    session: &Session<'_>,
    name: &str,
    change: impl Fn(&mut K) -> Result<()>,
) -> Result<K> {
    let mut tries_left = 20;
    loop {
        let mut object: K = fetch(session, name).await?;
        change(&mut object)?;
        check(&object)?;
        let document = serde_json::to_value(&object)?;
        match session.api().await?.send(Method::PUT, &object.path(), Some(&document)).await {
            Err(error) if status_code(&error) == Some(409) && tries_left > 0 => tries_left -= 1,
            stored => return Ok(serde_json::from_value(stored?)?),
        }
    }
}

/// Changes the object named by `--name` as far as flags were given.
pub async fn store_changes<K: Object>(
    session: &Session<'_>,
    change: impl Fn(Flags, &mut K) -> Result<()>,
) -> Result<K> {
    let flags = session.flags.without_defaults();
    let change = |object: &mut K| set_metadata(flags, object.meta_mut()).and_then(|()| change(flags, object));
    let stored = modify(session, &flags.text("name"), change).await?;
    print_notices(&stored);
    say!("{} '{}' updated", K::NOUN, stored.name());
    Ok(stored)
}

/// Stores the changes and waits until the object works.
pub async fn update<K: Object>(
    session: &Session<'_>,
    change: impl Fn(Flags, &mut K) -> Result<()>,
) -> Result<()> {
    readiness::wait_if_wanted(session, &store_changes(session, change).await?).await
}

pub fn print<K: Object>(flags: Flags, objects: &[K]) -> Result<()> {
    let format = flags.text("output");
    if output::structured(&format, &objects)? {
        return Ok(());
    }
    let wide: &[&str] = if format == "wide" { &["CREATED", "MESSAGE"] } else { &[] };
    let headings = [&["NAME"], K::HEADINGS, &["READY", "NAMESPACE"], wide].concat();
    let row = |object: &K| {
        let document = serde_json::to_value(object).unwrap_or_default();
        let ready = condition(&document, "Ready").unwrap_or_default();
        let state = readiness::summary(&ready);
        let namespace = object.meta().namespace.clone().unwrap_or_default();
        let created = document["metadata"]["creationTimestamp"].as_str().unwrap_or_default().to_owned();
        [vec![object.name().to_owned()], object.row(), vec![state, namespace, created, ready.message]]
            .concat()
    };
    output::table(&headings, objects.iter().map(row));
    for object in objects {
        let (what, document) = (format!("{} '{}'", K::NOUN, object.name()), serde_json::to_value(object)?);
        readiness::warn_of(&what, &document, &["Ready", "FieldsHonored"]);
    }
    Ok(())
}

pub async fn delete<K: Object>(session: &Session<'_>, name: &str) -> Result<()> {
    ensure!(!name.is_empty(), "the {}'s name is empty", K::NOUN);
    let namespace = session.namespace().await?;
    let deleted = found(session.api().await?.delete(&api::object(K::KIND, &namespace, name)).await)?;
    match deleted {
        Some(()) => {
            say!("{} '{name}' deleted", K::NOUN);
            match dependents::of::<K>(session, name).await {
                Ok(left) if left.is_empty() => {}
                Ok(left) => warn!("these still refer to it; create it again, or run their commands:{left}"),
                Err(error) => warn!("cannot tell what still refers to it: {error:#}"),
            }
        }
        None if session.flags.is_on("ignorenotfound") => {}
        None => bail!("{} '{name}' in namespace {namespace} not found", K::NOUN),
    }
    Ok(())
}

/// Refuses to delete what functions use.
pub async fn refuse_in_use<K: Object>(session: &Session<'_>, name: &str) -> Result<()> {
    let users = dependents::of::<K>(session, name).await?;
    bail!("{} '{name}' is used by these; delete them first, or add --force:{users}", K::NOUN)
}

pub fn duration(flags: Flags, flag: &str) -> Result<Duration> {
    parse_go_duration(&flags.text(flag)).with_context(|| format!("--{flag}"))
}

async fn wait<K: Object>(session: &Session<'_>) -> Result<()> {
    let (name, wanted) = (session.flags.text("name"), session.flags.text("for"));
    let wanted =
        wanted.strip_prefix("condition=").context("--for takes condition=TYPE or condition=TYPE=STATUS")?;
    let (type_, status) = wanted.split_once('=').unwrap_or((wanted, "True"));
    let path = api::object(K::KIND, &session.namespace().await?, &name);
    let mut poller = readiness::Poller::new(duration(session.flags, "timeout")?);
    loop {
        let object = found(session.api().await?.get::<Value>(&path).await)?;
        let seen = match object.as_ref().map(|object| condition(object, type_)) {
            Some(Some(seen)) if seen.status_text().eq_ignore_ascii_case(status) => break,
            Some(Some(seen)) => format!("it is {}: {}", seen.status_text(), output::printable(&seen.message)),
            Some(None) => "it has no such condition".to_owned(),
            None => "it was not found".to_owned(),
        };
        ensure!(
            poller.wait().await,
            "timed out waiting for {type_}={status} on {} '{name}'; {seen}",
            K::NOUN
        );
    }
    say!("{} '{name}' condition met: {type_}={status}", K::NOUN);
    Ok(())
}

/// The verbs that need nothing but the kind.
pub async fn run<K: Object>(verb: &str, session: &Session<'_>) -> Result<()> {
    let (flags, name) = (session.flags, session.flags.text("name"));
    match verb {
        "list" => print(flags, &fetch_all::<K>(session).await?),
        "get" | "getmeta" => {
            let object: K = fetch(session, &name).await?;
            if output::structured(&flags.text("output"), &object)? { Ok(()) } else { print(flags, &[object]) }
        }
        "delete" => delete::<K>(session, &name).await,
        "wait" => wait::<K>(session).await,
        _ => bail!("a {} has no command {verb}", K::NOUN),
    }
}

/// Also `create` and `update`, for a kind whose flags `configure` applies.
pub async fn run_with<K: Object + Default>(
    verb: &str,
    session: &Session<'_>,
    configure: impl Fn(Flags, &mut K) -> Result<()>,
) -> Result<()> {
    match verb {
        "create" => {
            let mut object = K::default();
            *object.meta_mut() = new_metadata(session).await?;
            configure(session.flags, &mut object)?;
            create(session, &object).await
        }
        "update" => update(session, configure).await,
        _ => run::<K>(verb, session).await,
    }
}
