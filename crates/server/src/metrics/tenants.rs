//! The metrics in tenants' routers and executors.
//!
//! No counter is a sum over tenants or triggers, since it would go down when one of them goes.

use std::time::Duration;

use futures::{StreamExt, stream::FuturesUnordered};
use meitner_executor::{FunctionSnapshot, Histogram};
use meitner_limits::{Limit, TenantLimits};
use meitner_router::{LATENCY_BOUNDS, Metrics, SeriesMetrics, TenantRouter};

use super::text::{Distribution, Exposition, Family, counter, gauge, histogram};
use crate::serve::Platform;

const IN_FLIGHT: Family = gauge("meitner_requests_in_flight", "Calls that are queued or running.");
const QUEUED: Family = gauge("meitner_queue_depth", "Calls that wait for an instance.");
const INSTANCES: Family = gauge("meitner_instances", "Instances, warm ones included.");
const SILENT: Family = gauge("meitner_silent_tenants", "Tenants whose executor did not answer this scrape.");
const FAILURES: Family =
    counter("fission_invocation_failures_total", "Calls that the platform had to answer.");
const CALLS: Family = counter("fission_function_calls_total", "Calls of functions.");
const ERRORS: Family = counter("fission_function_errors_total", "Calls with a status of 400 or more.");
const LATENCY: Family = histogram("fission_function_overhead_seconds", "Time to the response's headers.");
const COLD_STARTS: Family = counter("fission_function_cold_starts_total", "Instances loaded for a function.");
const COLD_START_ERRORS: Family = counter("fission_function_cold_start_errors_total", "Failed cold starts.");
const RUNNING: Family = histogram("fission_function_running_seconds", "How long calls held an instance.");
const REQUESTS: Family = counter("http_requests_total", "Requests to routes, and those that matched none.");
const REQUEST_TIME: Family = histogram("http_requests_duration_seconds", "Time to the response's headers.");
const OPEN_REQUESTS: Family =
    gauge("http_requests_in_flight", "Requests that wait for a response's headers.");

const EXECUTOR_TIMEOUT: Duration = Duration::from_secs(2);

/// Marks a tenant that has had instances or calls, so that its counters outlast them.
struct HasRun;

pub async fn add_to(out: &mut Exposition, platform: &Platform, is_shown: impl Fn(&str) -> bool) {
    for (code, count) in platform.public.unrouted() {
        out.add(REQUESTS, &[("code", code)], count as f64);
    }
    let (mut all_in_flight, mut all_instances, mut queries) = (0, 0, Vec::new());
    for tenant in platform.tenancy.tenants() {
        // A scrape of many tenants shares its thread with requests.
        tokio::task::consume_budget().await;
        let limits = TenantLimits::of(&tenant, &platform.default_limits);
        let (in_flight, instances) = (limits.used(Limit::InFlight), limits.used(Limit::Instances));
        (all_in_flight, all_instances) = (all_in_flight + in_flight, all_instances + instances);
        let is_shown = is_shown(tenant.name());
        let traffic = if is_shown { TenantRouter::of(&tenant).metrics() } else { Metrics::default() };
        add_traffic(out, tenant.name(), &traffic);
        if instances > 0 || !traffic.series.is_empty() {
            tenant.shared(|| HasRun);
        }
        // An idle tenant's executor is not woken.
        if in_flight > 0 || is_shown && tenant.get::<HasRun>().is_some() {
            let workloads = platform.executor.workloads(&tenant);
            queries.push(async move { (is_shown.then_some(tenant), workloads.functions().await) });
        }
    }
    let (asked, mut queued) = (queries.len(), 0);
    let answers = join_with_timeout(queries).await;
    out.add(SILENT, &[], (asked - answers.len()) as f64);
    for (shown, functions) in answers {
        tokio::task::consume_budget().await;
        queued += functions.iter().map(|function| function.waiting as u64).sum::<u64>();
        if let Some(tenant) = shown {
            functions.iter().for_each(|function| add_function(out, tenant.name(), function));
        }
    }
    for (family, value) in [(IN_FLIGHT, all_in_flight), (INSTANCES, all_instances), (QUEUED, queued)] {
        out.add(family, &[], value as f64);
    }
}

/// Asks all at once, and leaves out those that are late.
async fn join_with_timeout<F: Future>(queries: Vec<F>) -> Vec<F::Output> {
    FuturesUnordered::from_iter(queries).take_until(tokio::time::sleep(EXECUTOR_TIMEOUT)).collect().await
}

fn add_function(out: &mut Exposition, tenant: &str, function: &FunctionSnapshot) {
    let labels = [("function_namespace", tenant), ("function_name", &function.name)];
    out.add(COLD_STARTS, &labels, function.cold_starts as f64);
    out.add(COLD_START_ERRORS, &labels, function.cold_start_errors as f64);
    let Histogram { ref buckets, count, sum } = function.running_seconds;
    if count > 0 {
        out.observe(RUNNING, &labels, &Distribution { bounds: &Histogram::BOUNDS, buckets, count, sum });
    }
}

fn add_traffic(out: &mut Exposition, tenant: &str, traffic: &Metrics) {
    for (reason, count) in &traffic.failures {
        let labels =
            [("function_namespace", tenant), ("component", reason.component()), ("reason", reason.as_str())];
        out.add(FAILURES, &labels, *count as f64);
    }
    traffic.series.iter().for_each(|series| add_series(out, tenant, series));
}

fn add_series(out: &mut Exposition, tenant: &str, series: &SeriesMetrics) {
    let is_route = !series.trigger.is_empty();
    let of_route = [
        ("function_namespace", tenant),
        ("function_name", &series.function),
        ("trigger", &series.trigger),
        ("path", &series.path),
    ];
    if is_route {
        out.add(OPEN_REQUESTS, &of_route, series.in_flight as f64);
    }
    for calls in &series.calls {
        let code = calls.code.to_string();
        let of_method = [&of_route[..], &[("method", &calls.method)]].concat();
        let labels = [&of_method[..], &[("code", &code)]].concat();
        let (buckets, count, sum) = (&calls.buckets, calls.count, calls.seconds);
        let latency = Distribution { bounds: &LATENCY_BOUNDS, buckets, count, sum };
        out.add(CALLS, &labels, count as f64);
        out.observe(LATENCY, &labels, &latency);
        if calls.code >= 400 {
            out.add(ERRORS, &labels, count as f64);
        }
        if is_route {
            out.add(REQUESTS, &labels, count as f64);
            out.observe(REQUEST_TIME, &of_method, &latency);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn stuck_tenants_hold_up_neither_the_scrape_nor_the_others() {
        let query = async |tenant: u32| if tenant < 500 { std::future::pending().await } else { tenant };
        let began = tokio::time::Instant::now();
        assert_eq!(join_with_timeout((0..10_000).map(query).collect()).await.len(), 9500);
        assert_eq!(began.elapsed(), EXECUTOR_TIMEOUT);
    }
}
