//! The chart on a real cluster: `cargo xtask cluster test`, or see "Test it" in docs/kubernetes.md.
#![allow(clippy::unwrap_used)]

mod access;
mod builds;
mod chart;
mod faults;
mod lifecycle;
mod restarts;
mod support;
mod watches;

use std::time::Instant;

use futures::join;
use meitner_testkit::setup;

/// One test, because an upgrade or an outage must not overlap anything else.
#[tokio::test]
async fn the_chart_serves_tenants() {
    let platform = &setup!().join_cluster().await;
    chart::upgrade(platform, "watchScope=cluster").await;
    step("early pod", lifecycle::a_pod_serves_before_the_kubelet_reports_it(platform)).await;
    join!(
        step("lifecycle, cluster scope", lifecycle::all_executors_go_and_come_back(platform)),
        step("one namespace's user", access::rights_in_one_namespace_suffice_there_alone(platform)),
        step("build", builds::a_build_installs_a_dependency(platform)),
    );
    join!(
        step("bad image", faults::a_bad_image_is_named(platform)),
        step("quota", faults::a_used_up_quota_is_named_until_it_is_lifted(platform)),
        step("unsafe pod spec", faults::an_unsafe_pod_spec_is_refused(platform)),
        step("no room", faults::a_pod_without_a_node_waits_for_one(platform)),
        step("deleted pod", faults::a_deleted_pod_gets_no_more_requests(platform)),
    );

    let survivor =
        step("restart", restarts::a_restart_adopts_and_catches_up(platform, "watchScope=namespace")).await;
    step("lifecycle, namespace scope", lifecycle::all_executors_go_and_come_back(platform)).await;
    step("watches, namespace scope", watches::watches_go_with_their_tenants(platform)).await;

    step("upgrade", survivor.outlives_an_upgrade("watchScope=cluster")).await;
    // Kept to the end, because deleting so many namespaces keeps a small cluster busy for long.
    let _crowd = step("watches, cluster scope", watches::more_tenants_add_no_watch(platform)).await;
    step("API outage", restarts::a_cold_start_needs_no_api_server(platform)).await;
}

async fn step<T>(name: &str, work: impl Future<Output = T>) -> T {
    let start = Instant::now();
    println!("{name}: started");
    let result = Box::pin(work).await;
    println!("{name}: passed in {} s", start.elapsed().as_secs());
    result
}
