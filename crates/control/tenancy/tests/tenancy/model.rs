//! Random histories against the real manager. `TENANCY_SEEDS=10000` runs more, `TENANCY_SEED=7` one.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use fastrand::Rng;
use meitner_tenancy::{Phase, Settings, Tenancy, WatchScope};
use serde_json::json;

use crate::{
    faults::Fault,
    probe::{ALIVE_PER_TENANT, Misbehavior, PROBES, panic_quietly},
    world::*,
};

const NAMES: [&str; 3] = ["a", "b", "c"];
const STEPS: usize = 30;

/// What the API holds.
#[derive(Default)]
struct Model {
    namespaces: BTreeMap<&'static str, Namespace>,
    named: BTreeSet<&'static str>,
}

#[derive(Default)]
struct Namespace {
    labelled: bool,
    timers: BTreeSet<&'static str>,
}

#[test]
fn every_history_settles_on_the_desired_tenants() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let seeds =
        number("TENANCY_SEED").map_or(0..number("TENANCY_SEEDS").unwrap_or(200), |seed| seed..seed + 1);
    for seed in seeds {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        fastrand::seed(seed);
        if let Err(problem) = runtime.block_on(run(seed)) {
            panic!("seed {seed}: {problem}");
        }
    }
}

async fn run(seed: u64) -> Result<(), String> {
    let (mut rng, mut model, world) = (Rng::with_seed(seed), Model::default(), World::in_memory());
    let scope = if seed.is_multiple_of(2) { WatchScope::Cluster } else { WatchScope::Namespace };
    let settings = Settings { watch_scope: scope, event_source: None, ..Settings::default() };
    let mut tenancy = world.start(settings.clone(), &[]).await;
    for _ in 0..STEPS {
        match rng.u8(..50) {
            0 => {
                tenancy.shutdown().await;
                tenancy = world.start(settings.clone(), &[]).await;
            }
            1..30 => edit(&world, &mut model, &mut rng).await,
            _ => disturb(&world, &mut rng),
        }
        let pause = rng.choice([0, 0, 0, 1, 1, 30, 300, 3_000, 12_000]).unwrap();
        if pause > 0 {
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
    }
    world.faults.heal();
    world.lab.behave();
    // Long enough for a silent watch to be noticed, and for the slowest retry after that.
    pass(150).await;
    check(&world, &model, &tenancy, scope).await?;

    let calls = world.lab.calls("");
    tenancy.shutdown().await;
    expect("calls at shutdown", world.lab.calls(""), calls)?;
    expect("alive after shutdown", &world.lab.notes.lock().alive, &BTreeSet::new())?;
    expect("after shutdown", (tenancy.counts().tasks, world.faults.open_watches()), (0, 0))
}

async fn edit(world: &World, model: &mut Model, rng: &mut Rng) {
    let name = rng.choice(NAMES).unwrap();
    match (rng.u8(..10), model.namespaces.get_mut(name)) {
        (0, _) if model.named.remove(name) => world.delete(&format!("{FISSION_TENANTS}/{name}")).await,
        (0, _) => {
            model.named.insert(name);
            world.add_fission_tenant(json!({"name": name}), name).await;
        }
        (_, None) => {
            model.namespaces.insert(name, Namespace { labelled: true, ..Namespace::default() });
            world.add_tenant(name).await;
        }
        (1, Some(_)) => {
            model.namespaces.remove(name);
            world.delete_namespace(name).await;
        }
        (2 | 3, Some(namespace)) => {
            *namespace = Namespace { labelled: true, ..Namespace::default() };
            world.delete_namespace(name).await;
            world.add_tenant(name).await;
        }
        (4..7, Some(namespace)) => {
            namespace.labelled ^= true;
            world.label(name, MANAGED, namespace.labelled).await;
        }
        (_, Some(namespace)) => match rng.choice(["x", "y"]).unwrap() {
            timer if namespace.timers.insert(timer) => world.add_timer(name, timer, "@daily").await,
            timer => {
                namespace.timers.remove(timer);
                world.delete(&timer_path(name, timer)).await;
            }
        },
    }
}

fn disturb(world: &World, rng: &mut Rng) {
    let key = format!("{} {}", rng.choice(PROBES).unwrap().0, rng.choice(NAMES).unwrap());
    match rng.u8(..16) {
        0..6 => {
            let call = rng.choice(["onboard", "onboard", "offboard", "clean_up"]).unwrap();
            world.lab.play(
                &format!("{call} {key}"),
                rng.choice([Misbehavior::Fail, Misbehavior::Panic, Misbehavior::Hang]).unwrap(),
            );
        }
        6 | 7 => {
            let scope = world.lab.notes.lock().scopes.get(&key).cloned();
            scope.inspect(|scope| scope.spawn(async { panic_quietly() }));
        }
        8 => world.lab.behave(),
        9 => world.faults.outage(),
        10 => world.faults.mute_watches(),
        11 => world
            .faults
            .inject(rng.choice(["continue=", "watch=true", "timetriggers"]).unwrap(), Fault::Status(500)),
        12 | 13 => {
            world.faults.cut_watches();
            world.expire_history();
        }
        _ => world.faults.heal(),
    }
}

async fn check(world: &World, model: &Model, tenancy: &Tenancy, scope: WatchScope) -> Result<(), String> {
    let (mut records, mut seen) = (Vec::new(), BTreeMap::new());
    for (name, namespace) in
        model.namespaces.iter().filter(|(name, it)| it.labelled || model.named.contains(*name))
    {
        let stored = world.get(&format!("/api/v1/namespaces/{name}")).await.unwrap();
        records.push((
            name.to_string(),
            stored["metadata"]["uid"].as_str().unwrap().to_owned(),
            Phase::Active,
        ));
        let timers: Vec<_> = namespace.timers.iter().map(|timer| timer.to_string()).collect();
        seen.extend(PROBES.map(|(probe, _)| (format!("{probe} {name}"), timers.clone())));
    }
    let (tenants, counts) = (records.len(), tenancy.counts());
    let mut notes = world.lab.notes.lock();
    expect("violations", std::mem::take(&mut notes.violations), Vec::new())?;
    expect(
        "records",
        tenancy.records().into_iter().map(|it| (it.name, it.uid, it.phase)).collect(),
        records,
    )?;
    expect("feeds", &notes.seen, &seen)?;
    expect("footprints", &notes.footprints, &seen.into_keys().collect())?;
    expect("states, tasks and values", notes.alive.len(), tenants * ALIVE_PER_TENANT)?;
    let watches = counts.watches as usize - 2;
    // A cluster-wide watch runs from its first use.
    let expected = if scope == WatchScope::Cluster { watches.min(1) } else { tenants };
    expect("watches", watches, expected)?;
    // The directory and a sweeper per probe; for each tenant a driver, and a runner and a task per probe.
    expect("tasks", counts.tasks as usize, 1 + PROBES.len() + watches + tenants * (1 + 2 * PROBES.len()))
}

fn expect<T: PartialEq + std::fmt::Debug>(what: &str, found: T, expected: T) -> Result<(), String> {
    if found == expected { Ok(()) } else { Err(format!("{what}: found {found:?}, expected {expected:?}")) }
}
