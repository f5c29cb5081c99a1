//! The flags that set a Function's fields.

use anyhow::{Context, Result, ensure};
use clap::Arg;
use meitner_resources::{ExecutorType, Function, ObjectRef};
use serde_json::{Value, json};

use super::pod_resources;
use crate::{
    flags::{self, Flags, number, repeated, switch, text},
    objects,
};

fn of_every_function() -> Vec<Arg> {
    let own = [
        flags::name(),
        repeated("secret", "A Secret that it reads; replaces the list"),
        repeated("configmap", "A ConfigMap that it reads; replaces the list"),
        number("fntimeout", "Seconds that a call may take").visible_alias("ft").default_value("60"),
        number("idletimeout", "Seconds after which idle instances stop").default_value("120"),
        number("minscale", "The fewest instances (newdeploy, container) [default: 1]"),
        number("maxscale", "The most instances (newdeploy, container) [default: --minscale]"),
        number("targetcpu", "The CPU use, in percent, above which it scales out"),
    ];
    own.into_iter().chain(pod_resources::flags()).chain(objects::metadata_flags()).collect()
}

pub fn of_code() -> Vec<Arg> {
    let own = [
        text("env", "Its environment"),
        text("pkgname", "A package that exists, in place of code").visible_alias("pkg"),
        text("entrypoint", "The entry point, such as main.main").visible_alias("entry"),
        text("executortype", "How instances are made")
            .value_parser(["poolmgr", "newdeploy"])
            .default_value("poolmgr"),
        number("specializationtimeout", "Seconds that a cold start may take")
            .visible_alias("st")
            .default_value("120"),
        number("concurrency", "The most instances (poolmgr)").visible_alias("con").default_value("500"),
        number("requestsperpod", "Calls that one instance takes at a time (poolmgr)")
            .visible_alias("rpp")
            .default_value("1"),
        switch("onceonly", "Use each instance for one call (poolmgr)").visible_alias("yolo"),
        number("retainpods", "Instances that stay when idle (poolmgr)"),
        switch("streaming", "Limit silence in place of total time"),
        text("streamingprotocol", "auto, sse, chunked or websocket").default_value("auto"),
        number("streamingidletimeout", "The longest silence, in seconds").default_value("60"),
        number("streamingmaxduration", "The longest stream, in seconds; 0 for no limit"),
        switch("expose-as-mcp", "Stored, but not acted on"),
        text("tool-description", "Stored, but not acted on"),
        text("tool-name", "Stored, but not acted on"),
        text("tool-input-schema", "Stored, but not acted on").value_name("FILE"),
    ];
    of_every_function().into_iter().chain(own).chain(crate::code::flags()).collect()
}

pub fn of_container() -> Vec<Arg> {
    let own = [
        text("image", "The container's image"),
        number("port", "The port that it listens on").default_value("8888"),
        text("command", "Its command, split at spaces"),
        text("args", "Its arguments, split at spaces"),
        number("graceperiod", "Seconds that a stopping container gets").default_value("360"),
        text("imagepullsecret", "The Secret for pulling the image"),
    ];
    of_every_function().into_iter().chain(own).collect()
}

pub fn set_for_code(flags: Flags, function: &mut Function) -> Result<()> {
    let spec = &mut function.spec;
    flags.set("env", &mut spec.environment.name);
    flags.set("entrypoint", &mut spec.package.function_name);
    flags.set("concurrency", &mut spec.concurrency);
    flags.set("requestsperpod", &mut spec.requests_per_pod);
    flags.set("onceonly", &mut spec.once_only);
    flags.set("retainpods", &mut spec.retain_pods);
    let strategy = &mut spec.invoke_strategy.execution_strategy;
    flags.set("executortype", &mut strategy.executor_type);
    flags.set("specializationtimeout", &mut strategy.specialization_timeout);
    ensure!(
        flags.get::<i64>("specializationtimeout").is_none_or(|it| it >= 120),
        "--specializationtimeout must be 120 or more"
    );
    set_streaming(flags, function)?;
    set_tool(flags, function)?;
    set_common(flags, function)
}

pub fn warn_of_unused(flags: Flags, function: &Function) {
    if function.executor_type() == ExecutorType::PoolMgr {
        if let Some(flag) = flags.first_given(&["mincpu", "maxcpu", "minmemory", "maxmemory"]) {
            warn!(
                "on a cluster, --{flag} has no effect on a poolmgr function; there, set it on the environment"
            );
        }
    } else if let Some(flag) = flags.first_given(&["concurrency", "requestsperpod", "onceonly", "retainpods"])
    {
        warn!("--{flag} has an effect only with --executortype poolmgr");
    }
}

pub fn set_for_container(flags: Flags, function: &mut Function) -> Result<()> {
    let name = function.name().to_owned();
    let mut pod = function.spec.podspec.take().filter(Value::is_object).unwrap_or_else(|| json!({}));
    if !pod["containers"][0].is_object() {
        pod["containers"] = json!([{"name": name}]);
    }
    let container = &mut pod["containers"][0];
    if let Some(image) = flags.get::<String>("image") {
        container["image"] = image.into();
    }
    if let Some(port) = flags.get::<i64>("port") {
        ensure!((1..=65535).contains(&port), "--port must be from 1 to 65535");
        if !container["ports"][0].is_object() {
            container["ports"] = json!([{"name": "http-env"}]);
        }
        container["ports"][0]["containerPort"] = port.into();
    }
    for field in ["command", "args"] {
        if let Some(words) = flags.get::<String>(field) {
            container[field] = words.split_whitespace().collect();
        }
    }
    if let Some(seconds) = flags.get::<i64>("graceperiod") {
        pod["terminationGracePeriodSeconds"] = seconds.into();
    }
    if let Some(secret) = flags.get::<String>("imagepullsecret") {
        pod["imagePullSecrets"] = json!([{"name": secret}]);
    }
    function.spec.podspec = Some(pod);
    function.spec.invoke_strategy.execution_strategy.executor_type =
        ExecutorType::Container.as_str().to_owned();
    set_common(flags, function)
}

fn set_common(flags: Flags, function: &mut Function) -> Result<()> {
    let namespace = function.metadata.namespace.clone().unwrap_or_default();
    let spec = &mut function.spec;
    spec.invoke_strategy.strategy_type = "execution".to_owned();
    ensure!(flags.get::<i64>("fntimeout") != Some(0), "--fntimeout must be above 0");
    flags.set("fntimeout", &mut spec.function_timeout);
    spec.idle_timeout = flags.get("idletimeout").or(spec.idle_timeout);
    for (flag, references) in [("secret", &mut spec.secrets), ("configmap", &mut spec.configmaps)] {
        if flags.given(flag) {
            let names = flags.all(flag).into_iter().filter(|name| !name.is_empty());
            *references = names
                .map(|name| ObjectRef { namespace: namespace.clone(), name, ..Default::default() })
                .collect();
        }
    }
    pod_resources::set(flags, &mut spec.resources)?;
    set_scale(flags, function)
}

fn set_scale(flags: Flags, function: &mut Function) -> Result<()> {
    if function.executor_type() == ExecutorType::PoolMgr {
        flags.refuse(
            &["minscale", "maxscale", "targetcpu"],
            "needs --executortype newdeploy; a poolmgr function scales up to --concurrency",
        )?;
        return Ok(());
    }
    let strategy = &mut function.spec.invoke_strategy.execution_strategy;
    let is_new = strategy.max_scale == 0;
    strategy.min_scale = flags.get("minscale").unwrap_or(if is_new { 1 } else { strategy.min_scale });
    strategy.max_scale = flags.get("maxscale").unwrap_or(strategy.max_scale.max(strategy.min_scale).max(1));
    if let Some(percent) = flags.get::<i64>("targetcpu") {
        ensure!((1..=100).contains(&percent), "--targetcpu must be from 1 to 100");
        let target = json!({"type": "Utilization", "averageUtilization": percent});
        strategy.target_cpu_percent = 0;
        strategy.hpa_metrics.retain(|metric| metric["resource"]["name"] != "cpu");
        strategy.hpa_metrics.push(json!({"type": "Resource", "resource": {"name": "cpu", "target": target}}));
    }
    Ok(())
}

fn set_streaming(flags: Flags, function: &mut Function) -> Result<()> {
    let streaming = &mut function.spec.streaming;
    if !flags.get("streaming").unwrap_or(streaming.is_some()) {
        flags.refuse(
            &["streamingprotocol", "streamingidletimeout", "streamingmaxduration"],
            "needs --streaming",
        )?;
        *streaming = None;
        return Ok(());
    }
    let streaming = streaming.get_or_insert_default();
    flags.set("streamingprotocol", &mut streaming.protocol);
    flags.set("streamingidletimeout", &mut streaming.idle_timeout_seconds);
    flags.set("streamingmaxduration", &mut streaming.max_duration_seconds);
    Ok(())
}

fn set_tool(flags: Flags, function: &mut Function) -> Result<()> {
    let tool = &mut function.spec.tool;
    if !flags.get("expose-as-mcp").unwrap_or(tool.is_some()) {
        flags.refuse(&["tool-description", "tool-name", "tool-input-schema"], "needs --expose-as-mcp")?;
        *tool = None;
        return Ok(());
    }
    let tool = tool.get_or_insert_default();
    flags.set("tool-description", &mut tool.description);
    flags.set("tool-name", &mut tool.tool_name);
    if let Some(path) = flags.get::<String>("tool-input-schema") {
        let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        let schema = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        tool.input_schema = Some(schema.with_context(|| format!("{path} is not JSON"))?);
    }
    Ok(())
}
