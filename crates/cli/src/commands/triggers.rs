//! `meitner timetrigger`, `watch` and `mqtrigger`

use anyhow::{Context, Result};
use clap::{Arg, Command};
use jiff::Timestamp;
use meitner_resources::{FunctionRef, KubernetesWatchTrigger, MessageQueueTrigger, TimeTrigger};
use meitner_triggers::cron::Schedule;

use super::route::functions;
use crate::{
    flags::{self, Flags, changes, group, number, split_pair, text, verb},
    objects::{self, object},
    session::Session,
};

object!(TimeTrigger, "trigger", |it| {
    "CRON" => it.spec.cron,
    "FUNCTION_NAME" => functions(&it.spec.function_ref),
    "METHOD" => it.method(),
    "SUBPATH" => it.subpath(),
});

object!(KubernetesWatchTrigger, "trigger", |it| {
    "OBJTYPE" => it.spec.type_,
    "LABELS" => it.spec.label_selector.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(","),
    "FUNCTION_NAME" => functions(&it.spec.function_ref),
});

object!(MessageQueueTrigger, "trigger", |it| {
    "FUNCTION_NAME" => functions(&it.spec.function_ref),
    "MESSAGE_QUEUE_TYPE" => it.spec.message_queue_type,
    "TOPIC" => it.spec.topic,
});

fn cron_flag() -> Arg {
    text("cron", "Five fields, six with seconds first, or such as @hourly and @every 90s")
}

fn trigger_verbs(settings: Vec<Arg>, required: &[&'static str]) -> [Command; 6] {
    let settings = [vec![text("function", "The function to call")], settings].concat();
    let mut create = verb("create", "Add a trigger", settings.clone()).arg(flags::name().required(false));
    for flag in required.iter().chain(&["function"]) {
        create = create.mut_arg(flag, |flag| flag.required(true));
    }
    [
        create.args(objects::save_flags()),
        verb("update", "Change a trigger", settings).args([flags::name(), objects::no_wait_flag()]),
        objects::get_command("get"),
        objects::list_command(),
        objects::delete_command(),
        objects::wait_command(),
    ]
}

pub fn commands() -> [Command; 3] {
    let timer = vec![
        cron_flag(),
        text("method", "The HTTP method [default: POST]"),
        text("subpath", "The path [default: /]"),
    ];
    let schedule = [cron_flag().required(true), number("round", "How many times to show").default_value("1")];
    let watch = vec![
        text("type", "pod, service, replicationcontroller or job").default_value("pod"),
        text("selector", "Only objects with these labels, as a=b,c=d").short('l'),
    ];
    let queue = vec![
        text("topic", "The topic to read"),
        text("mqtype", "The kind of queue").default_value("kafka"),
        text("mqtkind", "keda or fission").default_value("keda"),
        text("resptopic", "The topic for answers"),
        text("errortopic", "The topic for failures"),
        number("maxretries", "Attempts after the first"),
        text("contenttype", "The Content-Type of calls").short('c').default_value("application/json"),
        number("pollinginterval", "Seconds between looks at the queue").default_value("30"),
        number("cooldownperiod", "Seconds before scaling to zero").default_value("300"),
        number("minreplicacount", "The fewest consumers").default_value("0"),
        number("maxreplicacount", "The most consumers").default_value("100"),
        changes("metadata", "A setting of the scaler to set or remove"),
        text("secret", "The Secret with the scaler's credentials"),
    ];
    [
        group("timetrigger", &["tt", "timer"], "Calls on a schedule")
            .subcommands(trigger_verbs(timer, &["cron"]))
            .subcommand(
                verb("showschedule", "Show when a schedule fires next", schedule).visible_alias("show"),
            ),
        group("watch", &["w"], "Calls when Kubernetes objects change").subcommands(trigger_verbs(watch, &[])),
        group("mqtrigger", &["mqt"], "Message-queue triggers: stored, but not acted on")
            .subcommands(trigger_verbs(queue, &["topic"])),
    ]
}

fn set_function(flags: Flags, reference: &mut FunctionRef) {
    if let Some(function) = flags.get::<String>("function") {
        *reference = FunctionRef::by_name(function);
    }
}

fn schedule(cron: &str) -> Result<Schedule> {
    Schedule::parse(cron).with_context(|| format!("--cron {cron:?}"))
}

pub async fn run_timer(verb: &str, session: &Session<'_>) -> Result<()> {
    let configure = |flags: Flags, trigger: &mut TimeTrigger| {
        set_function(flags, &mut trigger.spec.function_ref);
        flags.set("cron", &mut trigger.spec.cron);
        flags.set("method", &mut trigger.spec.method);
        flags.set("subpath", &mut trigger.spec.subpath);
        trigger.spec.method.make_ascii_uppercase();
        schedule(&trigger.spec.cron).map(drop)
    };
    if verb != "showschedule" {
        return objects::run_with(verb, session, configure).await;
    }
    let schedule = schedule(&session.flags.text("cron"))?;
    let mut time = Timestamp::now();
    say!("Current time: {time:.0}");
    for round in 1..=session.flags.number("round") {
        time = schedule.next_after(time).context("the schedule names no later time")?;
        say!("Next {round} invocation: {time:.0}");
    }
    Ok(())
}

pub async fn run_watch(verb: &str, session: &Session<'_>) -> Result<()> {
    let configure = |flags: Flags, trigger: &mut KubernetesWatchTrigger| {
        set_function(flags, &mut trigger.spec.function_ref);
        flags.set("type", &mut trigger.spec.type_);
        // A spec without a namespace needs a valid stand-in here; `spec apply` replaces it.
        trigger.spec.namespace = trigger.metadata.namespace.clone().unwrap_or_else(|| "default".to_owned());
        if let Some(selector) = flags.get::<String>("selector") {
            let pairs = selector.split(',').filter(|pair| !pair.is_empty());
            trigger.spec.label_selector =
                pairs.map(|pair| split_pair("selector", pair, '=')).collect::<Result<_>>()?;
        }
        Ok(())
    };
    objects::run_with(verb, session, configure).await
}

pub async fn run_queue(verb: &str, session: &Session<'_>) -> Result<()> {
    let configure = |flags: Flags, trigger: &mut MessageQueueTrigger| {
        let spec = &mut trigger.spec;
        set_function(flags, &mut spec.function_ref);
        flags.set("topic", &mut spec.topic);
        flags.set("mqtype", &mut spec.message_queue_type);
        flags.set("mqtkind", &mut spec.mqt_kind);
        flags.set("resptopic", &mut spec.response_topic);
        flags.set("errortopic", &mut spec.error_topic);
        flags.set("maxretries", &mut spec.max_retries);
        flags.set("contenttype", &mut spec.content_type);
        flags.set("secret", &mut spec.secret);
        spec.polling_interval = flags.get("pollinginterval").or(spec.polling_interval);
        spec.cooldown_period = flags.get("cooldownperiod").or(spec.cooldown_period);
        spec.min_replica_count = flags.get("minreplicacount").or(spec.min_replica_count);
        spec.max_replica_count = flags.get("maxreplicacount").or(spec.max_replica_count);
        flags.merge("metadata", &mut spec.metadata)
    };
    objects::run_with(verb, session, configure).await
}
