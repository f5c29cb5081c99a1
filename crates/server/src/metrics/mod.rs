//! What `/metrics` shows.

mod text;

use meitner_limits::{Limit, TenantLimits};
use meitner_router::{LATENCY_BOUNDS, TenantRouter};
use meitner_tenancy::{Phase, Tenant};

use self::text::{Distribution, Exposition, Family, counter, gauge, histogram};
use crate::serve::Platform;

const TENANTS: Family = gauge("meitner_tenants", "Tenants by phase.");
const TASKS: Family = gauge("meitner_tasks", "Tasks that belong to tenants or to their manager.");
const RUNTIME_TASKS: Family =
    gauge("meitner_runtime_tasks", "All tasks of the process, connections included.");
const WATCHES: Family = gauge("meitner_watches", "Watches on the resource API.");
const LEADER: Family = gauge("meitner_leader", "Whether this replica provisions.");
const SUBSCRIBER_RETRIES: Family =
    counter("meitner_subscriber_retries_total", "Failed attempts at onboarding.");
const WATCH_RETRIES: Family = counter("meitner_watch_retries_total", "Failed lists and watches.");
const IN_FLIGHT: Family = gauge("meitner_requests_in_flight", "Calls that are queued or running.");
const QUEUED: Family = gauge("meitner_queue_depth", "Calls that wait for an instance.");
const INSTANCES: Family = gauge("meitner_instances", "Instances, warm ones included.");
const FAILURES: Family =
    counter("fission_invocation_failures_total", "Calls that the platform had to answer.");
const CALLS: Family = counter("fission_function_calls_total", "Calls of functions.");
const ERRORS: Family = counter("fission_function_errors_total", "Calls with a status of 400 or more.");
const LATENCY: Family = histogram("fission_function_overhead_seconds", "Time to the response's headers.");
const COLD_STARTS: Family = counter("fission_function_cold_starts_total", "Instances loaded for a function.");
const COLD_START_ERRORS: Family = counter("fission_function_cold_start_errors_total", "Failed cold starts.");
const RUNNING: Family = histogram("fission_function_running_seconds", "How long calls held an instance.");

/// Series that name a tenant appear only for those that `is_shown`.
pub async fn render(platform: &Platform, is_shown: impl Fn(&str) -> bool) -> String {
    let mut out = Exposition::default();
    let (records, counts) = (platform.tenancy.records(), platform.tenancy.counts());
    for phase in [Phase::Registering, Phase::Active, Phase::Failed, Phase::Deregistering, Phase::Removed] {
        let count = records.iter().filter(|record| record.phase == phase).count();
        out.add(TENANTS, &[("phase", &phase.to_string())], count as f64);
    }
    let all_tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks() as u64;
    let totals = [
        (TASKS, counts.tasks),
        (RUNTIME_TASKS, all_tasks),
        (WATCHES, counts.watches),
        (LEADER, platform.tenancy.leadership().is_leader().into()),
        (SUBSCRIBER_RETRIES, counts.subscriber_retries),
        (WATCH_RETRIES, counts.watch_retries),
        (IN_FLIGHT, 0),
        (QUEUED, 0),
        (INSTANCES, 0),
    ];
    totals.into_iter().for_each(|(family, value)| out.add(family, &[], value as f64));
    for tenant in platform.tenancy.tenants() {
        add_tenant(&mut out, platform, &tenant, is_shown(tenant.name())).await;
    }
    out.finish()
}

async fn add_tenant(out: &mut Exposition, platform: &Platform, tenant: &Tenant, is_shown: bool) {
    let limits = TenantLimits::of(tenant, &platform.default_limits);
    out.add(IN_FLIGHT, &[], limits.used(Limit::InFlight) as f64);
    out.add(INSTANCES, &[], limits.used(Limit::Instances) as f64);
    let functions = platform.executor.workloads(tenant).functions().await;
    out.add(QUEUED, &[], functions.iter().map(|function| function.waiting).sum::<usize>() as f64);
    if !is_shown {
        return;
    }
    let namespace = ("function_namespace", tenant.name());
    for function in &functions {
        let (labels, running) = ([namespace, ("function_name", &function.name)], &function.running_seconds);
        out.add(COLD_STARTS, &labels, function.cold_starts as f64);
        out.add(COLD_START_ERRORS, &labels, function.cold_start_errors as f64);
        let bounds = &meitner_executor::Histogram::BOUNDS;
        out.observe(
            RUNNING,
            &labels,
            &Distribution { bounds, buckets: &running.buckets, count: running.count, sum: running.sum },
        );
    }
    let traffic = TenantRouter::of(tenant).metrics();
    for failure in &traffic.failures {
        out.add(
            FAILURES,
            &[namespace, ("component", &failure.component), ("reason", &failure.reason)],
            failure.count as f64,
        );
    }
    for (series, calls) in
        traffic.series.iter().flat_map(|series| series.calls.iter().map(move |calls| (series, calls)))
    {
        let code = calls.code.to_string();
        let labels = [
            namespace,
            ("function_name", &series.function),
            ("path", &series.path),
            ("method", &calls.method),
            ("code", &code),
        ];
        out.add(CALLS, &labels, calls.count as f64);
        if calls.code >= 400 {
            out.add(ERRORS, &labels, calls.count as f64);
        }
        let latency = Distribution {
            bounds: &LATENCY_BOUNDS,
            buckets: &calls.buckets,
            count: calls.count,
            sum: calls.seconds,
        };
        out.observe(LATENCY, &labels, &latency);
    }
}
