//! What a matched route leads to.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use http::Method;
use meitner_dispatch::Instances;
use meitner_resources::Function;

use crate::{
    cors::Cors,
    matching::Rule,
    metrics::Series,
    proxy::{SlowCalls, write_field},
    tenant::RequestTracker,
};

pub(crate) type Route = Rule<Action>;

pub(crate) struct Action {
    /// The trigger's own methods, without the OPTIONS that CORS adds.
    pub declared_methods: Box<[Method]>,
    pub keep_prefix: bool,
    pub cors: Option<Box<Cors>>,
    pub targets: Box<[Target]>,
}

pub(crate) struct Target {
    pub function: Arc<FunctionHandle>,
    pub weight: u32,
    pub series: Arc<Series>,
}

impl Action {
    /// A target at random, by weight.
    pub fn choose(&self) -> Option<&Target> {
        if let [only] = &*self.targets {
            return Some(only);
        }
        let total: u64 = self.targets.iter().map(|target| u64::from(target.weight)).sum();
        let (draw, mut reached) = (fastrand::u64(..total.max(1)), 0);
        self.targets.iter().find(|target| {
            reached += u64::from(target.weight);
            draw < reached
        })
    }
}

/// A function as the router calls it. Routes keep it through the function's edits.
pub(crate) struct FunctionHandle {
    pub name: Box<str>,
    pub tracker: Arc<RequestTracker>,
    pub instances: Arc<dyn Instances>,
    pub config: ArcSwap<CallConfig>,
    pub slow_calls: SlowCalls,
}

/// What the Function object says about calling it.
#[derive(PartialEq)]
pub(crate) struct CallConfig {
    /// The `X-Fission-Function-*` fields, ready for the wire.
    pub fields: Box<[u8]>,
    pub timeouts: Timeouts,
    pub calls_per_instance: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Timeouts {
    Request(Duration),
    Streaming { idle: Duration, max: Option<Duration> },
}

impl CallConfig {
    pub fn of(function: &Function) -> Self {
        let (metadata, mut fields) = (&function.metadata, Vec::new());
        for (name, value) in [
            ("X-Fission-Function-Uid", &metadata.uid),
            ("X-Fission-Function-Name", &metadata.name),
            ("X-Fission-Function-Namespace", &metadata.namespace),
            ("X-Fission-Function-Resourceversion", &metadata.resource_version),
        ] {
            write_field(&mut fields, name, value.as_deref().unwrap_or_default().as_bytes());
        }
        let timeouts = match &function.spec.streaming {
            Some(streaming) => {
                Timeouts::Streaming { idle: streaming.idle_timeout(), max: streaming.max_duration() }
            }
            None => Timeouts::Request(function.timeout()),
        };
        Self { fields: fields.into(), timeouts, calls_per_instance: function.requests_per_pod() }
    }
}
