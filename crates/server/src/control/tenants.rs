//! Tenants, their activity and their routes.

use axum::{
    Extension, Json,
    extract::{Query, State},
    http::{Method, Uri},
};
use meitner_control_api::{
    Activity, EventView, Explanation, FunctionActivity, LimitView, PoolActivity, SubscriberView, TenantView,
    UsageView,
};
use meitner_executor::FunctionSnapshot;
use meitner_limits::{HOSTS_ANNOTATION, Limit, TenantLimits};
use meitner_pods::PodUsage;
use meitner_router::{Metrics, TenantRouter};
use meitner_tenancy::{Record, SubscriberState};
use serde::Deserialize;

use super::{ControlError, JsonResult, Shared, access::Authorized};
use crate::{
    seams::{Mode, Principal, cluster::refused_limits},
    serve::Platform,
};

const LIST_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(3);

pub async fn list(
    State(platform): Shared,
    Extension(principal): Extension<Principal>,
) -> Json<Vec<TenantView>> {
    let records = match &principal {
        Principal::Tenant(own) => platform.tenancy.record(own).into_iter().collect(),
        _ => platform.tenancy.records(),
    };
    Json(records.into_iter().map(|record| view(&platform, record)).collect())
}

pub async fn status(access: Authorized) -> JsonResult<TenantView> {
    let record = access.platform.tenancy.record(&access.namespace).ok_or_else(|| access.no_tenant())?;
    let mut problem = None;
    if let Ok(tenant) = access.tenant() {
        // Listing measures the archives, of which a new process knows nothing.
        problem =
            match tokio::time::timeout(LIST_TIMEOUT, access.platform.archives.store(&tenant).list()).await {
                Ok(listed) => listed.err().map(|error| error.to_string()),
                Err(_) => Some("the archive store does not answer".to_owned()),
            };
    }
    let mut view = view(&access.platform, record);
    view.problems.extend(problem);
    Ok(Json(view))
}

fn view(platform: &Platform, record: Record) -> TenantView {
    let subscriber = |it: meitner_tenancy::SubscriberRecord| SubscriberView {
        error: it.last_error.filter(|_| it.state != SubscriberState::Active),
        state: it.state.to_string(),
        name: it.name,
    };
    let event = |it: meitner_tenancy::LifecycleEvent| EventView {
        time: it.at,
        text: if it.message.is_empty() {
            it.phase.to_string()
        } else {
            format!("{}: {}", it.phase, it.message)
        },
        took_seconds: (it.duration_micros > 0).then_some(it.duration_micros as f64 / 1e6),
    };
    let mut view = TenantView {
        phase: record.phase.to_string(),
        uid: record.uid,
        sources: record.sources.iter().map(ToString::to_string).collect(),
        subscribers: record.subscribers.into_iter().map(subscriber).collect(),
        limits: Vec::new(),
        hosts: vec![platform.router.address_of(&record.name)],
        egress: String::new(),
        problems: Vec::new(),
        events: record.events.into_iter().map(event).collect(),
        name: record.name,
    };
    if let Some(tenant) = platform.tenancy.tenant(&view.name) {
        let limits = TenantLimits::of(&tenant, &platform.default_limits);
        let usage = |it: Limit| LimitView {
            name: it.name().to_owned(),
            used: limits.used_by_all_replicas(it),
            max: limits.get(it),
        };
        view.limits = Limit::ALL.map(usage).into();
        let (mut granted, refused) = TenantRouter::of(&tenant).hosts();
        granted.retain(|host| !view.hosts.contains(host));
        view.hosts.extend(granted);
        view.egress = limits.current().egress.to_string();
        view.problems = limits.problems();
        if let Mode::Cluster(cluster) = &platform.mode {
            view.limits = Limit::ALL.into_iter().filter(|it| it.quota_name().is_none()).map(usage).collect();
            view.problems.extend(refused_limits(&limits.current(), tenant.name()));
            view.problems.extend(cluster.pods.egress_problems(&tenant));
        }
        view.problems.extend(refused.iter().map(|host| {
            format!("{HOSTS_ANNOTATION}: {host} is not granted, because it is another namespace's.")
        }));
    }
    view
}

pub async fn activity(access: Authorized) -> JsonResult<Activity> {
    let tenant = access.tenant()?;
    let (workloads, traffic) =
        (access.platform.executor.workloads(&tenant), TenantRouter::of(&tenant).metrics());
    let pool = |pool: meitner_executor::PoolSnapshot| PoolActivity {
        environment: pool.environment,
        warm: pool.warm,
        starting: pool.starting as u64,
        problem: pool.problem.map(|problem| problem.message),
    };
    let mut functions: Vec<_> =
        workloads.functions().await.into_iter().map(|it| function_activity(it, &traffic)).collect();
    let mut pools: Vec<_> = workloads.pools().await.into_iter().map(pool).collect();
    let usage = match &access.platform.mode {
        Mode::Machine(_) => workloads.usage().await,
        Mode::Cluster(cluster) => {
            let view = |PodUsage { pod, memory_bytes, cpu_cores }| {
                (pod, UsageView { memory_bytes, cpu_seconds: None, cpu_cores: Some(cpu_cores) })
            };
            cluster.pods.usage(tenant.name()).await.into_iter().map(view).collect()
        }
    };
    let loaded = functions.iter_mut().flat_map(|it| &mut it.instances);
    for instance in loaded.chain(pools.iter_mut().flat_map(|it| &mut it.warm)) {
        instance.usage = usage.get(&instance.name).copied();
    }
    Ok(Json(Activity { functions, pools }))
}

fn function_activity(function: FunctionSnapshot, traffic: &Metrics) -> FunctionActivity {
    let calls = || traffic.calls_of(&function.name);
    FunctionActivity {
        calls: calls().map(|calls| calls.count).sum(),
        errors: calls().filter(|calls| calls.code >= 400).map(|calls| calls.count).sum(),
        seconds: calls().map(|calls| calls.seconds).sum(),
        cold_starts: function.cold_starts,
        queued: function.waiting as u64,
        instances: function.instances,
        problem: function.problem.map(|problem| problem.message),
        name: function.name.clone(),
    }
}

#[derive(Deserialize)]
pub struct ExplainQuery {
    method: String,
    url: String,
}

pub async fn explain(
    State(platform): Shared,
    Extension(principal): Extension<Principal>,
    Query(query): Query<ExplainQuery>,
) -> JsonResult<Explanation> {
    let method = Method::from_bytes(query.method.as_bytes())
        .map_err(|_| ControlError::bad_request("that is no HTTP method"))?;
    let url = match query.url {
        path if path.starts_with('/') => format!("http://localhost{path}"),
        url if url.contains("://") => url,
        bare => format!("http://{bare}"),
    };
    let url: Uri =
        url.parse().map_err(|error| ControlError::bad_request(format!("cannot read the URL: {error}")))?;
    let viewer = match &principal {
        Principal::Tenant(own) => Some(
            platform
                .tenancy
                .tenant(own)
                .ok_or_else(|| ControlError::not_found(meitner_control_api::not_a_tenant(own)))?,
        ),
        _ => None,
    };
    let host = url.authority().map_or("", |authority| authority.as_str());
    let path = url.path_and_query().map_or("/", |path| path.as_str());
    let explanation = platform.router.explain(&method, host, path, viewer.as_ref());
    let mut lines = vec![explanation.summary];
    for miss in &explanation.near_misses {
        let host = if miss.host.is_empty() { "any host" } else { &miss.host };
        let problem = if miss.admitted { String::new() } else { format!(": {}", miss.message) };
        lines.push(format!(
            "Route {} fits the path too, for {} at {host}{problem}",
            miss.name,
            miss.methods.join(",")
        ));
    }
    Ok(Json(Explanation { matched: explanation.route.is_some(), lines }))
}
