//! Whether this process is the one that acts.

use tokio::{sync::watch, time::Instant};

/// Tells whether this process leads. Clones are cheap.
#[derive(Clone)]
pub struct Leadership(watch::Sender<LeaderState>);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LeaderState {
    pub term: Term,
    pub holder: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Term {
    #[default]
    Following,
    /// The Lease was ours when last seen, and may be relied on until then.
    Until(Instant),
    Unlimited,
}

impl Term {
    fn is_running(self) -> bool {
        match self {
            Self::Following => false,
            Self::Until(deadline) => Instant::now() < deadline,
            Self::Unlimited => true,
        }
    }
}

/// Grants and takes the leadership made by [`Leadership::manual`].
pub struct LeaderSwitch(Leadership);

impl LeaderSwitch {
    /// Makes the process lead or follow.
    pub fn set(&self, leading: bool) {
        self.0
            .set(LeaderState { term: if leading { Term::Unlimited } else { Term::Following }, holder: None });
    }
}

impl Leadership {
    /// For a process that has no replicas.
    pub fn always() -> Self {
        Self::manual(true).0
    }

    /// Leadership that is decided elsewhere, such as in a test.
    pub fn manual(leading: bool) -> (Self, LeaderSwitch) {
        let switch = LeaderSwitch(Self(watch::Sender::default()));
        switch.set(leading);
        (switch.0.clone(), switch)
    }

    /// Whether this process leads. It reads the clock, so it turns false at the renew deadline even
    /// if the election's task is stalled.
    pub fn is_leader(&self) -> bool {
        self.0.borrow().term.is_running()
    }

    /// Whether this process leads, or led and has seen no other holder since. While the API server is
    /// away nobody can take the Lease, so work that is safe to overlap briefly can go on.
    pub fn may_serve_cold(&self) -> bool {
        self.0.borrow().term != Term::Following
    }

    /// The identity in the Lease when it was last seen. `None` if it is free, or there is no election.
    pub fn holder(&self) -> Option<String> {
        self.0.borrow().holder.clone()
    }

    /// Resolves when this process leads, at once if it does.
    pub async fn acquired(&self) {
        self.wait_for(|state| state.term.is_running()).await;
    }

    /// Resolves when this process does not lead, at once if it does not.
    pub async fn lost(&self) {
        loop {
            let term = self.0.borrow().term;
            let changed = self.wait_for(|state| state.term != term);
            match term {
                _ if !term.is_running() => return,
                Term::Until(deadline) => drop(tokio::time::timeout_at(deadline, changed).await),
                _ => changed.await,
            }
        }
    }

    /// Never ends. Starts `work` whenever this process leads, and drops it when it no longer does.
    pub async fn while_leading<F: Future<Output = ()>>(&self, work: impl Fn() -> F) {
        loop {
            self.acquired().await;
            tokio::select! {
                biased;
                () = self.lost() => {}
                () = work() => {}
            }
        }
    }

    /// Resolves when [`may_serve_cold`](Self::may_serve_cold) is false, at once if it is.
    pub async fn superseded(&self) {
        self.wait_for(|state| state.term == Term::Following).await;
    }

    /// Resolves when [`holder`](Self::holder) is other than `known`.
    pub async fn holder_changed(&self, known: Option<&str>) {
        self.wait_for(|state| state.holder.as_deref() != known).await;
    }

    async fn wait_for(&self, wanted: impl FnMut(&LeaderState) -> bool) {
        // This holds a sender, so the channel cannot close.
        drop(self.0.subscribe().wait_for(wanted).await);
    }

    pub(crate) fn set(&self, state: LeaderState) {
        self.0.send_if_modified(|current| std::mem::replace(current, state.clone()) != state);
    }
}
