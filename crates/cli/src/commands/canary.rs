//! `meitner canary`

use anyhow::{Result, ensure};
use clap::{Arg, Command};
use meitner_resources::{CanaryConfig, HttpTrigger};

use crate::{
    flags::{self, Flags, group, number, text, verb},
    objects::{self, object},
    session::Session,
};

object!(CanaryConfig, "canary config", |it| {
    "TRIGGER" => it.spec.trigger,
    "FUNCTION-N" => it.spec.new_function,
    "FUNCTION-N-1" => it.spec.old_function,
    "WEIGHT-INCREMENT" => it.spec.weight_increment,
    "INTERVAL" => it.spec.duration,
    "FAILURE-THRESHOLD" => it.spec.failure_threshold,
    "STATUS" => it.status.status,
});

fn settings() -> [Arg; 5] {
    [
        flags::name(),
        number("increment-step", "Points of weight moved at each step")
            .visible_alias("step")
            .default_value("20"),
        text("increment-interval", "The time between steps")
            .aliases(["internal", "interval"])
            .default_value("2m"),
        number("failure-threshold", "The percentage of failures that undoes it")
            .visible_alias("threshold")
            .default_value("10"),
        objects::no_wait_flag(),
    ]
}

pub fn command() -> Command {
    let subjects = [
        text("httptrigger", "A route with weights"),
        text("newfunction", "The function that gains weight").visible_alias("newfn"),
        text("oldfunction", "The function that loses it").visible_alias("oldfn"),
    ];
    group("canary", &["canary-config"], "Gradual rollouts that undo themselves on errors").subcommands([
        verb("create", "Start a rollout", settings()).args(subjects.map(|flag| flag.required(true))),
        verb("update", "Change a rollout", settings()),
        objects::get_command("get"),
        objects::list_command(),
        objects::delete_command(),
        objects::wait_command(),
    ])
}

pub async fn run(verb: &str, session: &Session<'_>) -> Result<()> {
    if verb == "create" {
        let name = session.flags.text("httptrigger");
        let trigger: HttpTrigger = objects::fetch(session, &name).await?;
        let [new, old] = ["newfunction", "oldfunction"].map(|flag| session.flags.text(flag));
        let cure =
            format!("route update --name {name} --function {new} --weight 0 --function {old} --weight 100");
        for function in [new, old] {
            ensure!(
                trigger.spec.function_ref.function_weights.contains_key(&function),
                "route '{name}' has no weight for function '{function}'; give it one with {}",
                session.suggest(&cure).await
            );
        }
    }
    objects::run_with(verb, session, configure).await
}

fn configure(flags: Flags, canary: &mut CanaryConfig) -> Result<()> {
    let spec = &mut canary.spec;
    flags.set("httptrigger", &mut spec.trigger);
    flags.set("newfunction", &mut spec.new_function);
    flags.set("oldfunction", &mut spec.old_function);
    flags.set("increment-step", &mut spec.weight_increment);
    flags.set("increment-interval", &mut spec.duration);
    flags.set("failure-threshold", &mut spec.failure_threshold);
    spec.failure_type = "status-code".to_owned();
    Ok(())
}
