//! `meitner pkg`

use std::path::Path;

use anyhow::{Result, bail, ensure};
use clap::Command;
use http::Method;
use meitner_resources::{Archive, Environment, Function, ObjectMeta, Package, kubify};
use serde_json::{Value, json};

use super::archive;
use crate::{
    api::found,
    code::{self, Code},
    control,
    flags::{self, group, output_format, switch, text, verb},
    objects::{self, Object, object},
    output::{self, printable},
    readiness,
    session::Session,
};

object!(Package, "package", |it| {
    "BUILD_STATUS" => it.status.build_status,
    "ENV" => it.spec.environment.name,
    "LASTUPDATEDAT" => it.status.last_update_timestamp.as_ref().map(|time| time.0.to_string()).unwrap_or_default(),
});

pub fn command() -> Command {
    let environment = || text("env", "Its environment");
    let orphans = || switch("orphan", "Only those that no function uses");
    let to_file = || [flags::name(), text("output", "The file [default: standard output]").short('o')];
    group("package", &["pkg"], "Functions' code, and its builds").subcommands([
        verb("create", "Add a package", code::flags())
            .args([flags::name().required(false), environment().required(true)])
            .args(objects::save_flags()),
        verb("update", "Change a package", code::flags()).args([
            flags::name(),
            environment(),
            force_flag(),
            objects::no_wait_flag(),
        ]),
        verb("info", "Show its state and build log", [flags::name(), output_format()]),
        verb(
            "log",
            "Show its build log",
            [flags::name(), switch("follow", "Follow the build to its end").short('f')],
        )
        .visible_alias("logs"),
        verb("rebuild", "Build it again", [flags::name(), objects::no_wait_flag()]),
        verb("getsrc", "Save its source", to_file()),
        verb("getdeploy", "Save its deployment", to_file()),
        objects::list_command().args([orphans(), text("status", "Only those with this build status")]),
        objects::delete_command()
            .args([orphans().conflicts_with("name"), switch("force", "Even if functions use it").short('f')])
            .mut_arg("name", |name| name.required(false).required_unless_present("orphan")),
        objects::wait_command(),
    ])
}

pub fn force_flag() -> clap::Arg {
    switch("force", "Even if several functions share the package").short('f')
}

pub async fn run(verb: &str, session: &Session<'_>) -> Result<()> {
    let (flags, name) = (session.flags, session.flags.text("name"));
    match verb {
        "create" => create(session).await,
        "update" => update(session, &name).await,
        "info" => info(session, &objects::fetch(session, &name).await?),
        "log" => log(session, &name).await,
        "rebuild" => rebuild(session, &name).await,
        "getsrc" => save(session, &objects::fetch::<Package>(session, &name).await?.spec.source).await,
        "getdeploy" => save(session, &objects::fetch::<Package>(session, &name).await?.spec.deployment).await,
        "list" => objects::print(flags, &selected(session).await?),
        "delete" if flags.is_on("orphan") => {
            for package in selected(session).await? {
                objects::delete::<Package>(session, package.name()).await?;
            }
            Ok(())
        }
        "delete" if !flags.is_on("force") && !users(session, &name).await?.is_empty() => {
            objects::refuse_in_use::<Package>(session, &name).await
        }
        _ => objects::run::<Package>(verb, session).await,
    }
}

async fn users(session: &Session<'_>, package: &str) -> Result<Vec<String>> {
    let functions = objects::fetch_all::<Function>(session).await?;
    let users = functions.iter().filter(|function| function.package_name() == package);
    Ok(users.map(|it| it.name().to_owned()).collect())
}

async fn selected(session: &Session<'_>) -> Result<Vec<Package>> {
    let mut packages = objects::fetch_all::<Package>(session).await?;
    if let Some(status) = session.flags.get::<String>("status") {
        packages.retain(|package| package.status.build_status.eq_ignore_ascii_case(&status));
    }
    if session.flags.is_on("orphan") {
        let functions = objects::fetch_all::<Function>(session).await?;
        let uses = |function: &Function, package: &Package| {
            function.package_name() == package.name()
                && function.metadata.namespace == package.metadata.namespace
        };
        packages.retain(|package| !functions.iter().any(|function| uses(function, package)));
    }
    Ok(packages)
}

/// A package from the code flags, with the spec documents that must be written before it.
pub async fn new(session: &Session<'_>, metadata: ObjectMeta) -> Result<(Package, Vec<Value>)> {
    let flags = session.flags;
    ensure!(
        flags.first_given(&code::INPUTS).is_some(),
        "give the code with --code, --src, --deploy or --oci"
    );
    ensure!(flags.given("env"), "name its environment with --env");
    if !session.is_offline() {
        let name = flags.text("env");
        if found(objects::fetch::<Environment>(session, &name).await)?.is_none() {
            let cure = session.suggest(&format!("env create --name {name} --image IMAGE")).await;
            bail!("environment '{name}' is not found; make it with {cure}");
        }
    }
    let code = Code::gather(session).await?;
    let mut package = Package { metadata, ..Package::default() };
    package.spec.environment.namespace = session.namespace().await?;
    code.apply(flags, &mut package);
    Ok((package, code.upload_specs))
}

async fn create(session: &Session<'_>) -> Result<()> {
    let flags = session.flags;
    let mut metadata = objects::new_metadata(session).await?;
    if !flags.given("name") {
        ensure!(!flags.is_on("spec"), "--spec needs a --name");
        let first = code::INPUTS.iter().flat_map(|flag| flags.all(flag)).next().unwrap_or_default();
        let stem = kubify(&Path::new(&first).file_name().unwrap_or_default().to_string_lossy());
        metadata.name = Some(format!("{stem:.58}-{}", code::suffix()));
    }
    let (package, mut documents) = new(session, metadata).await?;
    if !session.is_offline() {
        return objects::create(session, &package).await;
    }
    objects::check(&package)?;
    documents.push(package.to_json());
    super::spec::write(flags, &documents)
}

/// Applies the code flags to a package. Returns it, with the names of the functions that use it.
pub async fn change(session: &Session<'_>, name: &str) -> Result<(Package, Vec<String>)> {
    let before: Package = objects::fetch(session, name).await?;
    let users = users(session, name).await?;
    ensure!(
        users.len() < 2 || session.flags.is_on("force"),
        "package '{name}' is shared by {}; add --force to change them all",
        users.join(", ")
    );
    let code = Code::gather(session).await?;
    let apply = |package: &mut Package| {
        code.apply(session.flags, package);
        Ok(())
    };
    let package = objects::modify(session, name, apply).await?;
    say!("package '{name}' updated");
    if package.spec.source.is_empty() && !before.spec.source.is_empty() {
        warn!(
            "package '{name}' no longer has its source, whose build would hold up or replace the new code; --src gives it one again"
        );
    }
    // Sending the same source again is how scripts retry, and the server sees no change in it.
    if package.spec == before.spec
        && package.status.build_status == "failed"
        && !package.spec.source.is_empty()
    {
        ask_for_build(session, &package).await?;
    }
    Ok((package, users))
}

/// Does what Fission's tools expect after a change, and moves the function along to a new environment.
pub fn refer_to(package: &Package, function: &mut Function) {
    let namespace = package.metadata.namespace.clone().unwrap_or_default();
    let reference = &mut function.spec.package.package_ref;
    (reference.name, reference.namespace) = (package.name().to_owned(), namespace.clone());
    reference.resource_version = package.metadata.resource_version.clone().unwrap_or_default();
    function.spec.environment.name = package.spec.environment.name.clone();
    function.spec.environment.namespace = namespace;
}

pub async fn refer_all_to(
    session: &Session<'_>,
    package: &Package,
    functions: &[String],
) -> Result<Vec<Function>> {
    let refer = |function: &mut Function| {
        refer_to(package, function);
        Ok(())
    };
    futures::future::try_join_all(functions.iter().map(|name| objects::modify(session, name, refer))).await
}

async fn update(session: &Session<'_>, name: &str) -> Result<()> {
    let (package, users) = change(session, name).await?;
    let functions = refer_all_to(session, &package, &users).await?;
    if readiness::should_wait(session).await? {
        readiness::wait_until_ready(session, &package).await?;
        for function in &functions {
            readiness::wait_until_ready(session, function).await?;
        }
    }
    Ok(())
}

fn info(session: &Session<'_>, package: &Package) -> Result<()> {
    if !output::structured(&session.flags.text("output"), package)? {
        say!("Name:        {}", package.name());
        say!("Environment: {}", package.spec.environment.name);
        say!("Status:      {}", package.status.build_status);
        if let Some(ready) = package.status.condition("Ready").filter(|ready| ready.status != "True") {
            say!("Reason:      {}", printable(&ready.message));
        }
        say!("Build Logs:\n{}", printable(package.status.build_log.trim_end()));
    }
    Ok(())
}

async fn log(session: &Session<'_>, name: &str) -> Result<()> {
    let mut poller = readiness::Poller::new(readiness::WAIT_TIMEOUT);
    let mut followed = false;
    let status = loop {
        let status = objects::fetch::<Package>(session, name).await?.status;
        if !session.flags.is_on("follow")
            || !matches!(status.build_status.as_str(), "" | "pending" | "running")
        {
            break status;
        }
        // A build may start over, after a change or under a new leader.
        if readiness::follow_build(session, &session.namespace().await?, name).await? {
            (followed, poller) = (true, readiness::Poller::new(readiness::WAIT_TIMEOUT));
        } else if status.build_status == "pending" {
            followed = false;
        }
        ensure!(
            poller.wait().await,
            "package '{name}' is due for a build, but none runs; see {}",
            session.suggest(&format!("pkg info --name {name}")).await
        );
    };
    if !followed {
        say!("{}", printable(status.build_log.trim_end()));
    }
    ensure!(
        !session.flags.is_on("follow") || status.build_status != "failed",
        "the build of package '{name}' failed"
    );
    Ok(())
}

async fn rebuild(session: &Session<'_>, name: &str) -> Result<()> {
    let package: Package = objects::fetch(session, name).await?;
    ensure!(
        !package.spec.source.is_empty(),
        "package '{name}' has no source to build; give it one with {}",
        session.suggest(&format!("pkg update --name {name} --src FILES")).await
    );
    ask_for_build(session, &package).await?;
    readiness::wait_if_wanted(session, &package).await
}

async fn ask_for_build(session: &Session<'_>, package: &Package) -> Result<()> {
    let pending = json!({"status": {"buildstatus": "pending"}});
    session.api().await?.patch(&format!("{}/status", package.path()), &pending).await?;
    say!("package '{}' is being built again", package.name());
    Ok(())
}

/// Writes the archive to `--output`, or to standard output.
pub async fn save(session: &Session<'_>, archive: &Archive) -> Result<()> {
    let file = session.flags.text("output");
    ensure!(!archive.is_empty(), "the package has no such archive");
    if let Some(oci) = &archive.oci {
        bail!("the code is in the image {}; pull it from there", printable(&oci.image));
    }
    if !archive.literal.is_empty() {
        return archive::save(&file, futures::stream::iter([Ok(archive.literal.clone().into())])).await;
    }
    match archive::id_in(&archive.url) {
        Some(id) => {
            let route = archive::one(&session.namespace().await?, &id);
            archive::save(&file, control::chunks(session.control().await?.call(Method::GET, &route).await?))
                .await
        }
        None => archive::save(&file, code::download(&archive.url).await?).await,
    }
}
