//! `meitner env`

use anyhow::{Result, ensure};
use clap::{Arg, Command};
use meitner_resources::{Environment, Function};
use serde_json::{Value, json};

use super::{function_runs::print_instances, pod_resources};
use crate::{
    flags::{self, Flags, changes, group, number, split_change, switch, text, verb},
    objects::{self, object},
    session::Session,
};

object!(Environment, "environment", |it| {
    "IMAGE" => it.spec.runtime.image,
    "BUILDER_IMAGE" => it.spec.builder.image,
    "POOLSIZE" => it.pool_size(),
    "CPU" => pod_resources::range(&it.spec.resources, "cpu"),
    "MEMORY" => pod_resources::range(&it.spec.resources, "memory"),
});

fn settings() -> Vec<Arg> {
    let own = [
        flags::name(),
        text("image", "The runtime's image"),
        text("builder", "The builder's image"),
        text("buildcmd", "The build command [default: build]"),
        number("poolsize", "How many instances wait warm").default_value("3"),
        number("graceperiod", "Seconds that a busy instance gets to finish")
            .visible_alias("period")
            .default_value("360"),
        text("imagepullsecret", "The Secret for pulling the images"),
        switch("keeparchive", "Hand archives to the runtime without unpacking them"),
        switch("externalnetwork", "Only has an effect in Fission with Istio"),
        changes("runtime-env", "A variable of functions to set or remove"),
        changes("builder-env", "A variable of builds to set or remove"),
    ];
    own.into_iter().chain(pod_resources::flags()).chain(objects::metadata_flags()).collect()
}

pub fn command() -> Command {
    group("environment", &["env"], "Runtimes that functions run in").subcommands([
        verb("create", "Add an environment", settings())
            .mut_arg("image", |image| image.required(true))
            .arg(
                number("version", "1: single files; 2: archives and builds; 3: also --poolsize")
                    .default_value("3"),
            )
            .args(objects::save_flags()),
        verb("update", "Change an environment", settings()).arg(objects::no_wait_flag()),
        objects::get_command("get"),
        objects::list_command(),
        objects::delete_command().arg(switch("force", "Even if functions use it").short('f')),
        objects::wait_command(),
        verb(
            "pods",
            "List its instances",
            [flags::name(), text("executortype", "Only those of this executor type")],
        )
        .visible_aliases(["pod", "po"]),
    ])
}

pub async fn run(verb: &str, session: &Session<'_>) -> Result<()> {
    let (flags, name) = (session.flags, session.flags.text("name"));
    match verb {
        "delete" if !flags.is_on("force") && !users(session, &name).await?.is_empty() => {
            objects::refuse_in_use::<Environment>(session, &name).await
        }
        "pods" => pods(session, &name).await,
        _ => objects::run_with(verb, session, configure).await,
    }
}

fn configure(flags: Flags, environment: &mut Environment) -> Result<()> {
    let name = environment.name().to_owned();
    let spec = &mut environment.spec;
    flags.set("version", &mut spec.version);
    flags.set("image", &mut spec.runtime.image);
    flags.set("builder", &mut spec.builder.image);
    flags.set("buildcmd", &mut spec.builder.command);
    flags.set("poolsize", &mut spec.poolsize);
    flags.set("graceperiod", &mut spec.termination_grace_period);
    flags.set("imagepullsecret", &mut spec.image_pull_secret);
    flags.set("keeparchive", &mut spec.keep_archive);
    flags.set("externalnetwork", &mut spec.allow_access_to_external_network);
    if !spec.builder.image.is_empty() && spec.builder.command.is_empty() {
        spec.builder.command = "build".to_owned();
    }
    ensure!(
        spec.version > 1 || !flags.given("builder"),
        "an environment of version 1 has no builder; use --version 3"
    );
    if spec.version < 3 && flags.given("poolsize") {
        warn!("--poolsize has no effect below --version 3: the pool has 3 instances");
    }
    set_variables(flags, "runtime-env", &name, &mut spec.runtime.container)?;
    set_variables(flags, "builder-env", "builder", &mut spec.builder.container)?;
    pod_resources::set(flags, &mut spec.resources)
}

fn set_variables(
    flags: Flags,
    flag: &str,
    container_name: &str,
    container: &mut Option<Value>,
) -> Result<()> {
    if flags.given(flag) {
        let mut changed =
            container.take().filter(Value::is_object).unwrap_or_else(|| json!({"name": container_name}));
        // The order stays, since a value may refer to an earlier variable.
        let mut variables = changed["env"].as_array().cloned().unwrap_or_default();
        for change in flags.all(flag) {
            let (name, value) = split_change(flag, &change)?;
            let place = variables.iter().position(|old| old["name"] == name).unwrap_or(variables.len());
            variables.retain(|old| old["name"] != name);
            if let Some(value) = value {
                variables.insert(place, json!({"name": name, "value": value}));
            }
        }
        changed["env"] = variables.into();
        *container = Some(changed);
    }
    Ok(())
}

async fn users(session: &Session<'_>, environment: &str) -> Result<Vec<Function>> {
    let functions = objects::fetch_all::<Function>(session).await?;
    Ok(functions.into_iter().filter(|function| function.environment_name() == environment).collect())
}

async fn pods(session: &Session<'_>, name: &str) -> Result<()> {
    objects::fetch::<Environment>(session, name).await?;
    let activity = session.control().await?.activity(&session.namespace().await?).await?;
    let wanted =
        |executor: &str| session.flags.get::<String>("executortype").is_none_or(|only| only == executor);
    let mut users = users(session, name).await?;
    users.retain(|function| wanted(function.executor_type().as_str()));
    let warm = activity.pools.iter().filter(|pool| pool.environment == name && wanted("poolmgr"));
    let loaded =
        activity.functions.iter().filter(|function| users.iter().any(|user| user.name() == function.name));
    print_instances(
        warm.map(|pool| ("", &pool.warm)).chain(loaded.map(|it| (it.name.as_str(), &it.instances))),
    );
    Ok(())
}
