//! Turns an HTTPTrigger into a route, or says why not.

use std::{collections::HashMap, sync::Arc};

use http::Method;
use meitner_resources::{HttpTrigger, ObjectMeta};

use super::condition::RouteCondition;
use crate::{
    PathKind, Template, TemplateError,
    cors::Cors,
    matching::RouteTenant,
    route::{Action, FunctionHandle, Route, Target},
};

pub(super) const TOO_MANY_REGEXES: &str = "TooManyRegexRoutes";

pub(super) type FunctionHandles = HashMap<String, Arc<FunctionHandle>>;

pub(super) fn created(metadata: &ObjectMeta) -> i64 {
    metadata.creation_timestamp.as_ref().map_or(i64::MAX, |time| time.0.as_second())
}

fn kind_of(trigger: &HttpTrigger) -> PathKind {
    if trigger.prefix().is_some() { PathKind::Prefix } else { PathKind::Exact }
}

/// `room` is the scan weight that the tenant has left. `weight` is set to the route's, as far as it is known.
pub(super) fn compile(
    trigger: &HttpTrigger,
    tenant: &Arc<RouteTenant>,
    handles: &FunctionHandles,
    room: usize,
    weight: &mut usize,
) -> Result<Route, RouteCondition> {
    let violations = trigger.validate();
    if !violations.is_empty() {
        return Err(RouteCondition::invalid(&violations));
    }
    let template = Template::parse_within(trigger.path(), kind_of(trigger), room).map_err(|error| {
        let mut reason = "InvalidRouteTemplate";
        if let TemplateError::OverWeight(least) = error {
            (reason, *weight) = (TOO_MANY_REGEXES, least);
        }
        RouteCondition::refused(reason, format!("{:?}: {error}", trigger.path()))
    })?;
    *weight = template.scan_weight();
    let method_names = trigger.methods();
    let declared_methods: Box<[Method]> = method_names.iter().filter_map(|name| name.parse().ok()).collect();
    if declared_methods.is_empty() {
        return Err(RouteCondition::invalid_spec("spec.methods: is empty; add a method such as GET"));
    }
    let cors = trigger.spec.cors_config.as_ref().map(|config| Cors::new(config, &method_names).map(Box::new));
    let cors = cors.transpose().map_err(|why| RouteCondition::refused("InvalidCorsConfig", why))?;
    let options = (cors.is_some() && !declared_methods.contains(&Method::OPTIONS)).then_some(Method::OPTIONS);
    Ok(Route {
        tenant: Arc::clone(tenant),
        name: trigger.name().into(),
        created: created(&trigger.metadata),
        host: Some(&*trigger.spec.host).filter(|host| !host.is_empty()).map(Into::into),
        exposed_hosts: trigger.exposed_hosts().map(Into::into).collect(),
        path: trigger.path().into(),
        template,
        methods: declared_methods.iter().cloned().chain(options).collect(),
        claims: Box::default(),
        action: Action {
            declared_methods,
            keep_prefix: trigger.spec.keep_prefix,
            cors,
            targets: targets(trigger, handles)?,
        },
    })
}

fn targets(trigger: &HttpTrigger, handles: &FunctionHandles) -> Result<Box<[Target]>, RouteCondition> {
    let (reference, trigger_name) = (&trigger.spec.function_ref, trigger.name());
    let target = |name: &str| {
        let missing =
            || format!("There is no function {name:?} in this namespace. Create it, or change the route.");
        let handle =
            handles.get(name).ok_or_else(|| RouteCondition::refused("FunctionNotFound", missing()))?;
        let weight = reference.function_weights.get(name).filter(|_| reference.is_weighted());
        Ok(Target {
            function: Arc::clone(handle),
            weight: weight.map_or(1, |weight| u32::try_from(*weight.max(&0)).unwrap_or(u32::MAX)),
            series: handle.tracker.counters.series(trigger_name, name, trigger.path()),
        })
    };
    let targets: Box<[Target]> =
        reference.names().into_iter().map(target).collect::<Result<_, RouteCondition>>()?;
    if targets.iter().all(|target| target.weight == 0) {
        return Err(RouteCondition::invalid_spec(
            "spec.functionref.functionweights: give one a weight above 0",
        ));
    }
    Ok(targets)
}
