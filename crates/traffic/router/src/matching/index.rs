//! All route tables, as tries over path segments.
//!
//! A node's key is a keyed hash of its table and the segments that lead to it, so all tries fit in one
//! flat map and an edit touches only the nodes along one path. Of the rules with one shape and method,
//! readers see the winner alone, however many tenants have `/hello`.

use std::{
    cmp::Ordering,
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use http::Method;
use parking_lot::Mutex;

use super::{Claim, Rule, Segment, ShardedMap};

/// Deeper segments are left to the template, which bounds the work for one path.
pub(super) const MAX_DEPTH: usize = 10;

/// The rules of one tenant, or of all, that name one host, or none.
#[derive(Clone, Copy, Hash)]
pub(crate) struct TableId<'a> {
    pub tenant: Option<u64>,
    pub host: Option<&'a str>,
}

/// A rule in one table, for one method. The lesser wins.
pub(crate) struct Ranked<T> {
    /// The same for all rules in a tenant's table.
    claim: Claim,
    pub rule: Arc<Rule<T>>,
}

impl<T> Ranked<T> {
    fn new(table: TableId<'_>, rule: &Arc<Rule<T>>, method: &Method) -> Self {
        let claim = if table.tenant.is_none() { rule.claim(method) } else { Claim::default() };
        Self { claim, rule: Arc::clone(rule) }
    }
}

impl<T> Clone for Ranked<T> {
    fn clone(&self) -> Self {
        Self { claim: self.claim, rule: Arc::clone(&self.rule) }
    }
}

impl<T> Ord for Ranked<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        let (own, others) = (&self.rule, &other.rule);
        (self.claim, &own.tenant.name, own).cmp(&(other.claim, &others.tenant.name, others))
    }
}

impl<T> PartialOrd for Ranked<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Ranked<T> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl<T> Eq for Ranked<T> {}

/// What is looked for.
#[derive(Clone, Copy)]
pub(crate) struct Query<'a> {
    pub method: &'a Method,
    pub path: &'a [u8],
    /// Whether rules that take every path count.
    pub catch_alls: bool,
}

/// The best rule so far, and whether one would have matched with another method.
pub(crate) struct Search<T> {
    pub best: Option<Ranked<T>>,
    pub other_method: bool,
    /// How many shapes lay on the way, matching or not.
    pub candidates: usize,
}

/// The winner for each method of one shape, best first.
type Winners<T> = Box<[(Method, Ranked<T>)]>;

struct View<T> {
    /// By their best winner.
    shapes: Box<[Winners<T>]>,
    literal_children: bool,
    any_child: bool,
}

struct Node<T> {
    groups: Vec<Candidates<T>>,
    /// How many rules lie below a literal segment, and below a variable.
    below: [usize; 2],
}

/// The rules with one shape and method. Never empty.
struct Candidates<T> {
    method: Method,
    rules: BTreeSet<Ranked<T>>,
}

impl<T> Candidates<T> {
    fn is_for(&self, method: &Method, rule: &Rule<T>) -> bool {
        self.method == method
            && self.rules.first().is_some_and(|first| first.rule.template.same_shape(&rule.template))
    }
}

pub(crate) struct Index<T> {
    hasher: RandomState,
    views: ShardedMap<Arc<View<T>>>,
    nodes: Mutex<HashMap<u64, Node<T>>>,
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self { hasher: RandomState::new(), views: ShardedMap::default(), nodes: Mutex::default() }
    }
}

impl<T> Index<T> {
    fn child(&self, parent: u64, literal: Option<&[u8]>) -> u64 {
        self.hasher.hash_one((parent, literal))
    }

    pub fn search(&self, table: TableId<'_>, query: Query<'_>) -> Search<T> {
        let mut search = Search { best: None, other_method: false, candidates: 0 };
        self.visit(self.hasher.hash_one(table), query.path.strip_prefix(b"/"), query, &mut search);
        search
    }

    fn visit(&self, key: u64, rest: Option<&[u8]>, wanted: Query<'_>, search: &mut Search<T>) {
        let children = self.views.read(key, |view| {
            search.candidates += view.shapes.len();
            // Each shape is matched at most once, however many methods it has.
            for winners in &view.shapes {
                let Some((_, first)) = winners.first() else { continue };
                let is_beaten = |ranked: &Ranked<T>| search.best.as_ref().is_some_and(|best| best < ranked);
                if is_beaten(first) {
                    break;
                }
                let counts =
                    |ranked: &Ranked<T>| wanted.catch_alls || !ranked.rule.template.takes_every_path();
                let is_match =
                    |ranked: &Ranked<T>| counts(ranked) && ranked.rule.template.is_match(wanted.path);
                match winners.iter().find(|(method, _)| method == wanted.method) {
                    Some((_, ranked)) if !is_beaten(ranked) && is_match(ranked) => {
                        search.best = Some(ranked.clone())
                    }
                    None if search.best.is_none() && !search.other_method => {
                        search.other_method = is_match(first)
                    }
                    _ => {}
                }
            }
            (view.literal_children, view.any_child)
        });
        let (Some((literal_children, any_child)), Some(rest)) = (children, rest) else { return };
        let mut parts = rest.splitn(2, |byte| *byte == b'/');
        let (segment, rest) = (parts.next(), parts.next());
        if literal_children {
            self.visit(self.child(key, segment), rest, wanted, search);
        }
        if any_child {
            self.visit(self.child(key, None), rest, wanted, search);
        }
    }

    /// The key of the rule's node, after showing `pass` each node on the way and which branch leaves it.
    fn descend(&self, table: TableId<'_>, rule: &Rule<T>, mut pass: impl FnMut(u64, usize)) -> u64 {
        let segments = rule.template.segments().iter().take(MAX_DEPTH);
        segments.fold(self.hasher.hash_one(table), |key, segment| {
            let literal = match segment {
                Segment::Literal(text) => Some(text.as_bytes()),
                Segment::Any => None,
            };
            pass(key, usize::from(literal.is_none()));
            self.child(key, literal)
        })
    }

    /// Returns whether the rule is the best of its shape for some method.
    pub fn insert(&self, table: TableId<'_>, rule: &Arc<Rule<T>>) -> bool {
        let mut nodes = self.nodes.lock();
        let empty = || Node { groups: Vec::new(), below: [0; 2] };
        let key = self.descend(table, rule, |key, branch| {
            let node = nodes.entry(key).or_insert_with(empty);
            node.below[branch] += 1;
            if node.below[branch] == 1 {
                self.publish(&mut nodes, key);
            }
        });
        let groups = &mut nodes.entry(key).or_insert_with(empty).groups;
        let mut wins = false;
        for method in &rule.methods {
            let ranked = Ranked::new(table, rule, method);
            let Some(candidates) = groups.iter_mut().find(|candidates| candidates.is_for(method, rule))
            else {
                groups.push(Candidates { method: method.clone(), rules: [ranked].into() });
                wins = true;
                continue;
            };
            if let Some(previous) = candidates.rules.first().filter(|winner| ranked < **winner) {
                previous.rule.tenant.notify_winner_changed();
                wins = true;
            }
            candidates.rules.insert(ranked);
        }
        self.publish(&mut nodes, key);
        wins
    }

    /// The rule must be in the table. Returns whether it was the best of its shape for some method.
    pub fn remove(&self, table: TableId<'_>, rule: &Arc<Rule<T>>) -> bool {
        let mut nodes = self.nodes.lock();
        let key = self.descend(table, rule, |key, branch| {
            let Some(node) = nodes.get_mut(&key) else { return };
            node.below[branch] = node.below[branch].saturating_sub(1);
            if node.below[branch] == 0 {
                self.publish(&mut nodes, key);
            }
        });
        let Some(node) = nodes.get_mut(&key) else { return false };
        let mut won = false;
        node.groups.retain_mut(|candidates| {
            let ranked = Ranked::new(table, rule, &candidates.method);
            if candidates.rules.remove(&ranked) && candidates.rules.first().is_none_or(|next| ranked < *next)
            {
                if let Some(next) = candidates.rules.first() {
                    next.rule.tenant.notify_winner_changed();
                }
                won = true;
            }
            !candidates.rules.is_empty()
        });
        self.publish(&mut nodes, key);
        won
    }

    fn publish(&self, nodes: &mut HashMap<u64, Node<T>>, key: u64) {
        let Some(node) = nodes.get(&key).filter(|node| !node.groups.is_empty() || node.below != [0; 2])
        else {
            nodes.remove(&key);
            return self.views.set(key, None);
        };
        let winner =
            |candidates: &Candidates<T>| Some((candidates.method.clone(), candidates.rules.first()?.clone()));
        let mut winners: Vec<_> = node.groups.iter().filter_map(winner).collect();
        winners.sort_by(|a, b| a.1.cmp(&b.1));
        let (mut shapes, mut positions) = (Vec::<Vec<_>>::new(), HashMap::new());
        for winner in &winners {
            let template = &winner.1.rule.template;
            let position = *positions.entry((template.kind(), template.shape())).or_insert(shapes.len());
            shapes.resize_with(shapes.len().max(position + 1), Vec::new);
            shapes[position].push(winner.clone());
        }
        let [literal_children, any_child] = node.below.map(|count| count > 0);
        let shapes = shapes.into_iter().map(Into::into).collect();
        self.views.set(key, Some(Arc::new(View { shapes, literal_children, any_child })));
    }

    /// The best of the rules with this one's shape and `method`.
    pub fn best_of_shape(&self, table: TableId<'_>, rule: &Rule<T>, method: &Method) -> Option<Ranked<T>> {
        let best = self.views.read(self.descend(table, rule, |_, _| ()), |view| {
            let same = |other: &Ranked<T>| other.rule.template.same_shape(&rule.template);
            let (_, best) =
                view.shapes.iter().flatten().find(|(served, other)| served == method && same(other))?;
            Some(best.clone())
        });
        best.flatten()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.nodes.lock().is_empty() && self.views.is_empty()
    }

    /// How many rules a reader of all nodes could meet.
    #[cfg(test)]
    pub fn visible_rules(&self) -> usize {
        self.nodes
            .lock()
            .keys()
            .filter_map(|key| self.views.read(*key, |view| view.shapes.iter().flatten().count()))
            .sum()
    }
}
