//! `meitner fn`

use anyhow::{Result, bail, ensure};
use clap::Command;
use meitner_resources::{ExecutorType, Function, FunctionRef, HttpTrigger, Package};

use super::{function_runs, function_settings as settings, package, route, spec};
use crate::{
    api::{self, found},
    code,
    flags::{self, Flags, group, verb},
    objects::{self, Object, object},
    output::printable,
    readiness,
    session::Session,
};

object!(Function, "function", |it| {
    "ENV" => it.environment_name(),
    "EXECUTORTYPE" => it.executor_type().as_str(),
    "MINSCALE" => it.strategy().min_scale,
    "MAXSCALE" => it.strategy().max_scale,
    "SECRETS" => it.spec.secrets.iter().map(|secret| secret.name.as_str()).collect::<Vec<_>>().join(","),
    "CONFIGMAPS" => it.spec.configmaps.iter().map(|map| map.name.as_str()).collect::<Vec<_>>().join(","),
});

pub fn command() -> Command {
    let [to_spec, ..] = objects::save_flags();
    group("function", &["fn"], "Functions")
        .subcommands([
            verb("create", "Add a function", settings::of_code())
                .args(route::path_flags())
                .args(objects::save_flags()),
            verb("update", "Change a function", settings::of_code()).args([
                package::force_flag(),
                objects::no_wait_flag(),
                to_spec.clone().hide(true),
            ]),
            verb(
                "run-container",
                "Add a function that is a container (needs a cluster)",
                settings::of_container(),
            )
            .visible_alias("runc")
            .mut_arg("image", |image| image.required(true))
            .args(objects::save_flags()),
            verb("update-container", "Change a container function", settings::of_container())
                .visible_alias("updatec")
                .args([objects::no_wait_flag(), to_spec.hide(true)]),
            verb("get", "Print its code", [flags::name()]),
            objects::get_command("getmeta"),
            objects::list_command(),
            objects::delete_command(),
            objects::wait_command(),
            flags::unsupported("tools"),
            flags::unsupported("run-local").alias("runl"),
        ])
        .subcommands(function_runs::commands())
}

pub async fn run(verb: &str, session: &Session<'_>) -> Result<()> {
    match verb {
        "create" => create(session).await,
        "update" | "update-container" if session.flags.is_on("spec") => {
            bail!(
                "{verb} does not take --spec: edit the function's file in ./specs, then run `meitner spec apply`"
            )
        }
        "update" => update(session).await,
        "run-container" => objects::run_with("create", session, settings::set_for_container).await,
        "update-container" => {
            let change = |flags: Flags, function: &mut Function| {
                ensure!(
                    function.executor_type() == ExecutorType::Container,
                    "it is not a container; use `update` in place of `update-container`"
                );
                settings::set_for_container(flags, function)
            };
            objects::update(session, change).await
        }
        "get" => {
            let function: Function = objects::fetch(session, &session.flags.text("name")).await?;
            ensure!(
                function.executor_type() != ExecutorType::Container,
                "a container has no code to print; use {}",
                session.suggest(&format!("fn getmeta --name {}", function.name())).await
            );
            let package: Package = objects::fetch(session, function.package_name()).await?;
            package::save(session, &package.spec.deployment).await
        }
        "getmeta" if !session.flags.given("output") => {
            print_metadata(&objects::fetch(session, &session.flags.text("name")).await?);
            Ok(())
        }
        "test" => function_runs::test(session).await,
        "log" => function_runs::logs(session).await,
        "pods" => function_runs::pods(session).await,
        "describe" => function_runs::describe(session).await,
        "tools" => bail!("Meitner does not publish functions as MCP tools"),
        "run-local" => bail!(
            "run-local is not supported: `meitner serve` runs functions on this machine, without Docker"
        ),
        _ => objects::run::<Function>(verb, session).await,
    }
}

fn print_metadata(function: &Function) {
    say!("Name: {}", function.name());
    say!("Environment: {}", function.environment_name());
    let metadata = &function.metadata;
    for (heading, pairs) in [("Labels", &metadata.labels), ("Annotations", &metadata.annotations)] {
        if let Some(pairs) = pairs.as_ref().filter(|pairs| !pairs.is_empty()) {
            say!("{heading}:");
            pairs.iter().for_each(|(key, value)| say!("  {key}={}", printable(value)));
        }
    }
}

fn refuse_code_beside_package(flags: Flags) -> Result<()> {
    match flags.first_given(&code::INPUTS).filter(|_| flags.given("pkgname")) {
        Some(flag) => {
            bail!("give either --pkgname or --{flag}")
        }
        None => Ok(()),
    }
}

async fn create(session: &Session<'_>) -> Result<()> {
    let (flags, namespace) = (session.flags, session.namespace().await?);
    refuse_code_beside_package(flags)?;
    let mut function = Function { metadata: objects::new_metadata(session).await?, ..Function::default() };
    settings::set_for_code(flags, &mut function)?;
    settings::warn_of_unused(flags, &function);
    let route = route_to(flags, &function)?;
    if !session.is_offline() {
        let exists = found(session.api().await?.get::<serde_json::Value>(&function.path()).await)?.is_some();
        let name = function.name();
        let update = format!("fn update --name {name}");
        ensure!(
            !exists,
            "function '{name}' already exists; change it with {}",
            session.suggest(&update).await
        );
        if let Some(route) = &route {
            route::refuse_duplicate(session, route).await?;
        }
    }
    let (package, mut documents) = match flags.get::<String>("pkgname") {
        Some(name) if session.is_offline() => (spec::find_package(flags, &name)?, Vec::new()),
        Some(name) => (objects::fetch(session, &name).await?, Vec::new()),
        None => {
            let name = format!("{:.26}-{}", function.name(), objects::random_name());
            package::new(session, objects::named(&name, &namespace)).await?
        }
    };
    if flags.given("env") && flags.text("env") != package.spec.environment.name {
        warn!("the package's environment, '{}', is used in place of --env", package.spec.environment.name);
    }
    package::refer_to(&package, &mut function);
    objects::check(&function)?;
    if !session.is_offline() {
        return store_all(session, package, function, route).await;
    }
    documents.extend((!flags.given("pkgname")).then(|| package.to_json()));
    documents.push(function.to_json());
    spec::write(flags, &documents)?;
    route.map_or(Ok(()), |route| spec::write(flags, &[route.to_json()]))
}

fn route_to(flags: Flags, function: &Function) -> Result<Option<HttpTrigger>> {
    if flags.first_given(&["url", "prefix"]).is_none() {
        ensure!(!flags.given("method"), "--method needs --url or --prefix");
        return Ok(None);
    }
    let name = format!("{:.50}-{}", function.name(), code::suffix());
    let metadata = objects::named(&name, function.namespace());
    let mut route = HttpTrigger { metadata, ..HttpTrigger::default() };
    route.spec.function_ref = FunctionRef::by_name(function.name());
    route::set_path(flags, &mut route);
    objects::check(&route)?;
    Ok(Some(route))
}

async fn store_all(
    session: &Session<'_>,
    mut package: Package,
    mut function: Function,
    route: Option<HttpTrigger>,
) -> Result<()> {
    let is_own_package = !session.flags.given("pkgname");
    if is_own_package {
        package = objects::store(session, &package).await?;
        package::refer_to(&package, &mut function);
    }
    let function = match objects::store(session, &function).await {
        Ok(function) => function,
        // Only a refusal shows that the function was not stored after all.
        Err(error) if is_own_package && api::status_code(&error).is_some() => {
            let _ = objects::delete::<Package>(session, package.name()).await;
            return Err(error);
        }
        Err(error) => return Err(error),
    };
    let route = match route {
        Some(route) => Some(objects::store(session, &route).await?),
        None => None,
    };
    if readiness::should_wait(session).await? {
        readiness::wait_until_ready(session, &package).await?;
        readiness::wait_until_ready(session, &function).await?;
        if let Some(route) = route {
            readiness::wait_until_ready(session, &route).await?;
        }
    }
    Ok(())
}

async fn update(session: &Session<'_>) -> Result<()> {
    let (flags, name) = (session.flags.without_defaults(), session.flags.text("name"));
    refuse_code_beside_package(flags)?;
    let mut trial: Function = objects::fetch(session, &name).await?;
    ensure!(
        trial.executor_type() != ExecutorType::Container,
        "it is a container; use `update-container` in place of `update`"
    );
    // A bad flag must be refused before the package changes.
    settings::set_for_code(flags, &mut trial)?;
    settings::warn_of_unused(flags, &trial);
    objects::check(&trial)?;
    let package_name = flags.get("pkgname").unwrap_or_else(|| trial.package_name().to_owned());
    let package = if flags.first_given(&[&code::INPUTS[..], &["env", "buildcmd"]].concat()).is_some() {
        let (package, mut others) = package::change(session, &package_name).await?;
        others.retain(|other| *other != name);
        package::refer_all_to(session, &package, &others).await?;
        Some(package)
    } else if flags.given("pkgname") {
        Some(objects::fetch(session, &package_name).await?)
    } else {
        None
    };
    let change = |flags: Flags, function: &mut Function| {
        settings::set_for_code(flags, function)?;
        package.iter().for_each(|package| package::refer_to(package, function));
        Ok(())
    };
    let function = objects::store_changes(session, change).await?;
    if readiness::should_wait(session).await? {
        if let Some(package) = &package {
            readiness::wait_until_ready(session, package).await?;
        }
        readiness::wait_until_ready(session, &function).await?;
    }
    Ok(())
}
