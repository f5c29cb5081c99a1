//! The objects that refer to another, each with the command that ends the reference.

use anyhow::Result;
use meitner_resources::{
    CanaryConfig, Function, FunctionRef, HttpTrigger, KubernetesWatchTrigger, MessageQueueTrigger, Package,
    TimeTrigger,
};

use crate::{
    objects::{self, Object},
    output::printable,
    session::Session,
};

/// One line for each object that refers to this one; empty if there is none.
pub async fn of<K: Object>(session: &Session<'_>, name: &str) -> Result<String> {
    let calls = |reference: &FunctionRef| reference.names().contains(&name);
    let lines = match K::KIND.kind {
        "Environment" => vec![
            to_delete(session, "fn", |it: &Function| it.environment_name() == name).await?,
            to_delete(session, "pkg", |it: &Package| it.spec.environment.name == name).await?,
        ],
        "Package" => vec![to_delete(session, "fn", |it: &Function| it.package_name() == name).await?],
        "Function" => vec![
            to_delete(session, "canary", |it: &CanaryConfig| {
                it.is_pending() && (it.spec.new_function == name || it.spec.old_function == name)
            })
            .await?,
            routes(session, name).await?,
            to_delete(session, "timer", |it: &TimeTrigger| calls(&it.spec.function_ref)).await?,
            to_delete(session, "watch", |it: &KubernetesWatchTrigger| calls(&it.spec.function_ref)).await?,
            to_delete(session, "mqt", |it: &MessageQueueTrigger| calls(&it.spec.function_ref)).await?,
        ],
        "HTTPTrigger" => vec![
            to_delete(session, "canary", |it: &CanaryConfig| it.is_pending() && it.spec.trigger == name)
                .await?,
        ],
        _ => Vec::new(),
    };
    Ok(printable(&lines.concat()))
}

async fn to_delete<K: Object>(
    session: &Session<'_>,
    group: &str,
    refers: impl Fn(&K) -> bool,
) -> Result<String> {
    let mut lines = String::new();
    for object in objects::fetch_all::<K>(session).await?.iter().filter(|object| refers(object)) {
        let cure = session.suggest(&format!("{group} delete --name {}", object.name())).await;
        lines += &format!("\n  {} '{}': {cure}", K::KIND.kind, object.name());
    }
    Ok(lines)
}

/// A route that also leads to another function is handed to the one of most weight.
async fn routes(session: &Session<'_>, function: &str) -> Result<String> {
    let mut lines = String::new();
    for route in objects::fetch_all::<HttpTrigger>(session).await? {
        let (name, reference) = (route.name(), &route.spec.function_ref);
        if !reference.names().contains(&function) {
            continue;
        }
        let others = reference.names().into_iter().filter(|other| *other != function);
        let command = match others.max_by_key(|other| reference.function_weights.get(*other)) {
            Some(other) => format!("route update --name {name} --function {other}"),
            None => format!("route delete --name {name}"),
        };
        lines += &format!("\n  HTTPTrigger '{name}' ({}): {}", route.path(), session.suggest(&command).await);
    }
    Ok(lines)
}
