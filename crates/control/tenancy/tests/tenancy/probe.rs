//! Subscribers that note what happens to them, and misbehave on request.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use meitner_tenancy::{BoxError, Scope, Stage, Subscriber, Tenant};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::world::Timer;

pub const PROBES: [(&str, Stage); 4] = [
    ("rights", Stage::Rights),
    ("pools", Stage::Workloads),
    ("timers", Stage::Workloads),
    ("routes", Stage::Routes),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Misbehavior {
    Fail,
    Panic,
    /// Until the trick is taken back.
    Hang,
}

/// Calls are named like `onboard routes shop`.
#[derive(Default)]
pub struct Lab {
    tricks: watch::Sender<HashMap<String, Misbehavior>>,
    pub notes: Mutex<Notes>,
}

/// Keyed like `routes shop`.
#[derive(Default)]
pub struct Notes {
    pub calls: Vec<String>,
    /// States, tasks and shared values that have not been dropped.
    pub alive: BTreeSet<String>,
    /// What a real subscriber would have left in the cluster.
    pub footprints: BTreeSet<String>,
    pub scopes: HashMap<String, Scope>,
    /// The names in each feed's latest snapshot.
    pub seen: BTreeMap<String, Vec<String>>,
    pub violations: Vec<String>,
}

impl Lab {
    pub fn play(&self, call: &str, trick: Misbehavior) {
        self.tricks.send_modify(|tricks| tricks.extend([(call.to_owned(), trick)]));
    }

    pub fn behave(&self) {
        self.tricks.send_modify(HashMap::clear);
    }

    pub fn calls(&self, prefix: &str) -> usize {
        self.notes.lock().calls.iter().filter(|call| call.starts_with(prefix)).count()
    }

    pub fn alive(&self, tenant: &str) -> usize {
        self.notes.lock().alive.iter().filter(|name| name.ends_with(&format!(" {tenant}"))).count()
    }

    pub fn scope(&self, key: &str) -> Scope {
        self.notes.lock().scopes[key].clone()
    }

    pub fn sees(&self, key: &str, names: &[&str]) -> bool {
        self.notes.lock().seen.get(key).is_some_and(|seen| seen == names)
    }

    async fn call(&self, call: String) -> Result<(), BoxError> {
        self.notes.lock().calls.push(call.clone());
        let mut tricks = self.tricks.subscribe();
        let trick = tricks
            .wait_for(|tricks| tricks.get(&call) != Some(&Misbehavior::Hang))
            .await?
            .get(&call)
            .copied();
        match trick {
            Some(Misbehavior::Fail) => Err("on purpose".into()),
            Some(Misbehavior::Panic) => panic_quietly(),
            _ => Ok(()),
        }
    }

    fn hold(self: &Arc<Self>, name: String) -> Alive {
        let mut notes = self.notes.lock();
        if !notes.alive.insert(name.clone()) {
            notes.violations.push(format!("two of {name}"));
        }
        Alive(self.clone(), name)
    }
}

pub fn panic_quietly() -> ! {
    std::panic::resume_unwind(Box::new("on purpose"))
}

pub struct Alive(Arc<Lab>, String);

impl Drop for Alive {
    fn drop(&mut self) {
        let mut notes = self.0.notes.lock();
        notes.alive.remove(&self.1);
        if let Some(key) = self.1.strip_prefix("task ") {
            notes.seen.remove(key);
        }
    }
}

/// A shared value that holds its own tenant.
pub struct Cycle {
    _tenant: Tenant,
    _alive: Alive,
}

/// A state and a task for each probe, and one shared value.
pub const ALIVE_PER_TENANT: usize = 2 * PROBES.len() + 1;

pub struct Probe {
    pub name: &'static str,
    pub stage: Stage,
    pub lab: Arc<Lab>,
}

impl Subscriber for Probe {
    type State = (Scope, Alive);

    fn name(&self) -> &'static str {
        self.name
    }

    fn stage(&self) -> Stage {
        self.stage
    }

    async fn onboard(&self, scope: Scope) -> Result<Self::State, BoxError> {
        let (key, lab) = (format!("{} {}", self.name, scope.name()), self.lab.clone());
        let (state, task) = (lab.hold(format!("state {key}")), lab.hold(format!("task {key}")));
        scope.shared(|| Cycle {
            _tenant: (*scope).clone(),
            _alive: lab.hold(format!("shared {}", scope.name())),
        });
        lab.notes.lock().footprints.insert(key.clone());
        lab.notes.lock().scopes.insert(key.clone(), scope.clone());
        let (mut feed, call) = (scope.feed::<Timer>(), format!("onboard {key}"));
        scope.spawn(async move {
            let _task = task;
            loop {
                let names =
                    feed.next().await.iter().map(|timer| timer.metadata.name.clone().unwrap()).collect();
                lab.notes.lock().seen.insert(key.clone(), names);
            }
        });
        self.lab.call(call).await?;
        Ok((scope, state))
    }

    async fn offboard(&self, (scope, _): &Self::State) {
        {
            let mut notes = self.lab.notes.lock();
            for (earlier, _) in PROBES.iter().filter(|(_, stage)| *stage < self.stage) {
                if !scope.is_removed() || notes.alive.contains(&format!("state {earlier} {}", scope.name())) {
                    notes.violations.push(format!("{} left {} before {earlier}", self.name, scope.name()));
                }
            }
        }
        let key = format!("{} {}", self.name, scope.name());
        self.lab.call(format!("offboard {key}")).await.unwrap_or_else(|_| panic_quietly());
        self.lab.notes.lock().footprints.remove(&key);
    }

    async fn clean_up(&self, namespace: &str) -> Result<(), BoxError> {
        let key = format!("{} {namespace}", self.name);
        self.lab.call(format!("clean_up {key}")).await?;
        let mut notes = self.lab.notes.lock();
        if notes.alive.contains(&format!("task {key}")) {
            notes.violations.push(format!("cleaned up a running {key}"));
        }
        notes.footprints.remove(&key);
        Ok(())
    }

    async fn leftovers(&self) -> Result<Vec<String>, BoxError> {
        let notes = self.lab.notes.lock();
        Ok(notes
            .footprints
            .iter()
            .filter_map(|key| Some(key.strip_prefix(self.name)?.trim().to_owned()))
            .collect())
    }
}
