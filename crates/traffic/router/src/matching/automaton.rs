//! A template's regex as a DFA. It matches in one step per byte, and can say which paths it takes.

use std::collections::HashMap;

use regex_automata::{
    Anchored, MatchKind,
    hybrid::dfa::DFA,
    nfa::thompson::{self, WhichCaptures},
    util::{start, syntax},
};

/// The memory for building one. The result takes at most half.
const MAX_BUILD_BYTES: usize = 512 * 1024;
/// The bytes of all states' sets of NFA states, times the byte classes that each is stepped through.
const MAX_BUILD_WORK: usize = 8 << 20;
/// An ordinary path has up to so many segments, each of up to so many lower-case letters.
const ORDINARY_DEPTH: usize = 8;
const ORDINARY_LETTERS: u8 = 12;

type State = u16;
/// No byte leads out of these two.
const REJECT: State = 0;
const ACCEPT: State = 1;
const START: State = 2;

/// By depth, the share of ordinary paths that match.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PathShares([f64; ORDINARY_DEPTH]);

impl PathShares {
    /// Whether it is over half, at more than one depth.
    pub fn is_most(&self) -> bool {
        // Exactly half must not pass by a rounding error.
        self.0.iter().filter(|share| **share > 0.500_001).count() > 1
    }

    /// A path that is in both counts twice.
    pub fn plus(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|depth| self.0[depth] + other.0[depth]))
    }
}

#[derive(Debug)]
pub(super) struct Automaton {
    class_of: [u8; 256],
    classes: usize,
    /// By state, then by class.
    transitions: Vec<State>,
    /// By state: whether a path that ends there matches.
    accepts: Vec<bool>,
    /// One of the shortest paths that match.
    pub example: Option<Vec<u8>>,
    /// False if it needs too many states. Those that were left out accept, so it matches too many paths.
    pub is_exact: bool,
}

impl Automaton {
    pub fn new(source: &str) -> Self {
        let (transitions, accepts) = (vec![REJECT, ACCEPT], vec![false, true]);
        let mut automaton =
            Self { class_of: [0; 256], classes: 1, transitions, accepts, example: None, is_exact: false };
        automaton.is_exact = automaton.add_states(source).is_some();
        let states = usize::from(automaton.transitions.iter().copied().fold(START, State::max)) + 1;
        automaton.transitions.resize(states * automaton.classes, ACCEPT);
        automaton.transitions.shrink_to_fit();
        automaton.accepts.resize(states, true);
        automaton
    }

    /// `None` if it stops at a limit.
    fn add_states(&mut self, source: &str) -> Option<()> {
        let config = DFA::config().match_kind(MatchKind::All).cache_capacity(MAX_BUILD_BYTES);
        // A full cache is then an error, so that states keep their ids.
        let dfa = (DFA::builder().configure(config.minimum_cache_clear_count(Some(0))))
            .syntax(syntax::Config::new().utf8(false))
            .thompson(thompson::Config::new().utf8(false).which_captures(WhichCaptures::None))
            .build(source)
            .ok()?;
        let mut cache = dfa.create_cache();
        let (empty_bytes, row_bytes) = (cache.memory_usage(), 4 << dfa.byte_classes().stride2());
        let bytes: Vec<u8> = dfa.byte_classes().representatives(..).filter_map(|it| it.as_u8()).collect();
        self.class_of = std::array::from_fn(|byte| dfa.byte_classes().get(byte as u8));
        self.classes = bytes.len();
        self.transitions = [REJECT, ACCEPT].into_iter().flat_map(|state| vec![state; bytes.len()]).collect();

        // Breadth first. Each state comes with the index and the byte that first led to it.
        let start = dfa.start_state(&mut cache, &start::Config::new().anchored(Anchored::Yes)).ok()?;
        let (mut found, mut states) = (vec![(start, None)], HashMap::from([(start, START)]));
        let mut index = 0;
        while let Some(&(from, _)) = found.get(index) {
            for &byte in &bytes {
                let to = dfa.next_state(&mut cache, from, byte).ok()?;
                let unused = State::try_from(found.len()).ok()?.checked_add(START)?;
                self.transitions.push(match to {
                    _ if to.is_match() => ACCEPT,
                    _ if to.is_dead() => REJECT,
                    _ => *states.entry(to).or_insert_with(|| {
                        found.push((to, Some((index, byte))));
                        unused
                    }),
                });
            }
            let accepts = dfa.next_eoi_state(&mut cache, from).ok()?.is_match();
            self.accepts.push(accepts);
            if accepts && self.example.is_none() {
                let steps = std::iter::successors(found[index].1, |(before, _)| found[*before].1);
                self.example.insert(steps.map(|(_, byte)| byte).collect()).reverse();
            }
            let set_bytes = cache.memory_usage().saturating_sub(empty_bytes + found.len() * row_bytes);
            if set_bytes * bytes.len() > MAX_BUILD_WORK {
                return None;
            }
            index += 1;
        }
        Some(())
    }

    fn next(&self, state: usize, byte: u8) -> State {
        self.transitions[state * self.classes + usize::from(self.class_of[usize::from(byte)])]
    }

    pub fn is_match(&self, path: &[u8]) -> bool {
        let mut state = START;
        for byte in path {
            state = self.next(state.into(), *byte);
            if state < START {
                break;
            }
        }
        self.accepts[usize::from(state)]
    }

    /// All ordinary paths are counted, so a catch-all cannot hide by leaving some out.
    pub fn path_shares(&self) -> PathShares {
        // By state, the share of paths that lead there. Each length of a segment weighs the same.
        let mut shares = vec![0.0; self.accepts.len()];
        shares[usize::from(START)] = 1.0;
        let (letters, mut by_depth): (Vec<u8>, _) = ((b'a'..=b'z').collect(), PathShares::default());
        for at_depth in &mut by_depth.0 {
            let mut within = self.spread(&shares, b"/");
            shares.fill(0.0);
            for _ in 0..ORDINARY_LETTERS {
                within = self.spread(&within, &letters);
                for (share, part) in shares.iter_mut().zip(&within) {
                    *share += part / f64::from(ORDINARY_LETTERS);
                }
            }
            let matched = shares.iter().zip(&self.accepts).filter(|(_, accepts)| **accepts);
            *at_depth = matched.map(|(share, _)| share).sum();
        }
        by_depth
    }

    /// The shares after one more byte, which is any of `bytes`.
    fn spread(&self, shares: &[f64], bytes: &[u8]) -> Vec<f64> {
        let mut after = vec![0.0; shares.len()];
        for (state, share) in shares.iter().enumerate().filter(|(_, share)| **share > 0.0) {
            for byte in bytes {
                after[usize::from(self.next(state, *byte))] += share / bytes.len() as f64;
            }
        }
        after
    }
}
