//! The processor and memory flags of environments and functions.

use anyhow::{Result, ensure};
use clap::Arg;
use meitner_resources::{Quantity, Resources};

use crate::flags::{Flags, number};

pub fn flags() -> [Arg; 4] {
    [
        number("mincpu", "CPU request, in millicores"),
        number("maxcpu", "CPU limit, in millicores [default: the request]"),
        number("minmemory", "Memory request, in MiB"),
        number("maxmemory", "Memory limit, in MiB [default: the request]"),
    ]
}

pub fn set(flags: Flags, resources: &mut Resources) -> Result<()> {
    for (resource, unit) in [("cpu", "m"), ("memory", "Mi")] {
        let (request, limit) =
            (flags.get::<i64>(&format!("min{resource}")), flags.get::<i64>(&format!("max{resource}")));
        if let (Some(request), Some(limit)) = (request, limit) {
            ensure!(request <= limit, "--min{resource} ({request}) is above --max{resource} ({limit})");
        }
        let quantity = |amount: i64| Quantity(format!("{amount}{unit}"));
        if let Some(request) = request {
            resources.requests.insert(resource.to_owned(), quantity(request));
            resources.limits.entry(resource.to_owned()).or_insert(quantity(request));
        }
        if let Some(limit) = limit {
            resources.limits.insert(resource.to_owned(), quantity(limit));
        }
    }
    Ok(())
}

/// Such as `100m..200m`, or nothing.
pub fn range(resources: &Resources, resource: &str) -> String {
    let amounts =
        [&resources.requests, &resources.limits].map(|amounts| amounts.get(resource).map(|it| it.0.as_str()));
    match amounts {
        [None, None] => String::new(),
        [request, limit] => format!("{}..{}", request.unwrap_or_default(), limit.unwrap_or_default()),
    }
}
