//! The tables against a matcher that is too simple to be wrong.

use fastrand::Rng;
use futures::FutureExt;

use super::*;

type TestRule = Arc<Rule<()>>;

fn rule(tenant: &Arc<RouteTenant>, created: i64, host: Option<&str>, path: &str, kind: PathKind) -> Rule<()> {
    Rule {
        tenant: Arc::clone(tenant),
        name: format!("r{created}").into(),
        created,
        host: host.map(Into::into),
        exposed_hosts: Box::default(),
        path: path.into(),
        template: Template::parse(path, kind).unwrap(),
        methods: [Method::GET].into(),
        claims: [Claim { since: 0, created }].into(),
        action: (),
    }
}

/// Tries every way to split `path`. Variables are named for their pattern.
fn naive_match(template: &str, path: &str, kind: PathKind, after_slash: bool) -> bool {
    let Some(first) = template.chars().next() else {
        return path.is_empty() || kind == PathKind::Prefix && (after_slash || path.starts_with('/'));
    };
    if first != '{' {
        return path.starts_with(first) && naive_match(&template[1..], &path[1..], kind, first == '/');
    }
    let (variable, rest) = template.split_once('}').unwrap();
    (0..=path.len()).any(|length| {
        let text = &path[..length];
        let fits = match variable.split_once(':') {
            Some((_, ".*")) => true,
            Some(_) => !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()),
            None => !text.is_empty() && !text.contains('/'),
        };
        fits && naive_match(rest, &path[length..], kind, false)
    })
}

fn naive_find(
    rules: &[TestRule],
    shared: bool,
    host: &str,
    method: &Method,
    path: &str,
) -> Result<String, u16> {
    let owner = if host == "given.example" { Some("t1") } else { host.strip_suffix(".localhost") };
    let visible = rules.iter().filter(|rule| {
        owner.map_or(shared && !rule.template.takes_every_path(), |owner| *rule.tenant.name == *owner)
            && rule.host.as_deref().is_none_or(|named| named == host)
            && naive_match(&rule.path, path, rule.template.kind(), false)
    });
    let fitting = visible.clone().filter(|rule| rule.methods.contains(method));
    let earliest = fitting.clone().min_by_key(|rule| (rule.claim(method), &rule.tenant.name));
    let own = fitting.filter(|rule| earliest.is_some_and(|earliest| earliest.tenant.id == rule.tenant.id));
    let winner = own.min_by_key(|rule| (rule.host.is_none(), rule.template.precedence(), rule.created));
    winner.map(|rule| rule.name.to_string()).ok_or(if visible.count() > 0 { 405 } else { 404 })
}

fn random_path(random: &mut Rng, parts: &[&str]) -> String {
    let part =
        |index: usize| format!("/{}", parts[random.usize(..parts.len())].replace('#', &index.to_string()));
    let mut parts: Vec<_> = (0..3).map(part).collect();
    parts.truncate(random.usize(1..=3));
    parts.concat()
}

#[test]
fn tables_agree_with_a_naive_matcher_through_edits() {
    let hosts = ["open.example", "given.example", "t0.localhost", "t1.localhost", "gone.localhost"];
    let methods = [Method::GET, Method::POST];
    let mut outcomes = std::collections::BTreeMap::new();
    for seed in 0..24 {
        let (mut random, shared) = (Rng::with_seed(seed), seed % 4 != 0);
        let tables = Tables::new("localhost", shared);
        let tenants = ["t0", "t1", "t2"].map(|name| RouteTenant::new(name, 0));
        let claims = [(0, "t0.localhost"), (1, "t1.localhost"), (1, "given.example")];
        claims.iter().for_each(|(who, host)| tables.hosts.set_claim(&tenants[*who], host, true));
        let mut rules: Vec<TestRule> = Vec::new();
        let mut claimed = std::collections::BTreeMap::new();
        for step in 0..40 {
            if !rules.is_empty() && random.u8(..4) == 0 {
                tables.remove(&rules.swap_remove(random.usize(..rules.len())));
            }
            let parts = ["a", "a", "b", "ab", "1", "", "{v#}", "{v#}", "a{v#}", "{v#:.*}", r"{v#:\d+}"];
            let path = random_path(&mut random, &parts);
            let kind = if random.bool() { PathKind::Exact } else { PathKind::Prefix };
            let host = (random.u8(..3) == 0).then(|| hosts[random.usize(..5)]);
            let created = random.i64(0..50) * 100 + step;
            let mut new = rule(&tenants[random.usize(..3)], created, host, &path, kind);
            new.methods = methods.iter().filter(|_| random.u8(..3) > 0).cloned().collect();
            let mut claim = |method: &Method| {
                let key = (new.tenant.id, host, kind, new.template.shape().to_owned(), method.to_string());
                *claimed.entry(key).or_insert_with(|| Claim { since: random.u64(..20), created: 0 })
            };
            new.claims = new.methods.iter().map(&mut claim).collect();
            if !new.methods.is_empty() {
                rules.push(Arc::new(new));
                tables.insert(&rules[rules.len() - 1]);
            }
            for _ in 0..20 {
                let path = random_path(&mut random, &["a", "a", "b", "ab", "1", "", "a1"]);
                let (host, method) = (hosts[random.usize(..5)], &methods[random.usize(..2)]);
                let found = match tables.find(host, method, path.as_bytes()) {
                    Found::Rule(rule, _) => Ok(rule.name.to_string()),
                    Found::OtherMethod => Err(405),
                    Found::Nothing => Err(404),
                    Found::Undecided => Err(503),
                };
                assert_eq!(
                    found,
                    naive_find(&rules, shared, host, method, &path),
                    "seed {seed}: {host}{path}"
                );
                *outcomes.entry(found.err()).or_insert(0) += 1;
            }
        }
        rules.iter().for_each(|rule| tables.remove(rule));
        claims.iter().for_each(|(who, host)| tables.hosts.set_claim(&tenants[*who], host, false));
        assert!(tables.index.is_empty() && tables.overlaps.is_empty() && tables.hosts.is_empty());
    }
    assert!(outcomes.len() == 3 && outcomes.values().all(|count| *count > 300), "{outcomes:?}");
}

#[test]
fn of_many_tenants_with_one_path_readers_see_the_winner_and_only_the_next_winner_is_notified() {
    let tables = Tables::new("localhost", true);
    let hello =
        |age| Arc::new(rule(&RouteTenant::new(&format!("t{age}"), 0), age, None, "/hello", PathKind::Exact));
    let rules: Vec<TestRule> = (0..10_000).map(hello).collect();
    rules.iter().for_each(|rule| tables.insert(rule));
    assert_eq!(tables.index.visible_rules(), 10_000 + 1, "one in each tenant's table, one in the shared");
    assert_eq!(tables.shadowed(&rules[1], &[Method::GET]), Some(Method::GET));

    tables.remove(&rules[0]);
    let told = rules.iter().filter(|rule| rule.tenant.status_changed.notified().now_or_never().is_some());
    assert_eq!(told.map(|rule| rule.created).collect::<Vec<_>>(), [1]);
    assert!(matches!(tables.find("", &Method::GET, b"/hello"), Found::Rule(rule, _) if rule.created == 1));
}

#[test]
fn a_shape_is_one_candidate_whatever_its_methods() {
    let (tables, tenant) = (Tables::new("localhost", true), RouteTenant::new("t", 0));
    for (created, methods) in [(0, [Method::GET, Method::PUT]), (1, [Method::POST, Method::DELETE])] {
        let rule = rule(&tenant, created, None, "/{id:[0-9]+}", PathKind::Exact);
        tables.insert(&Arc::new(Rule { methods: methods.into(), ..rule }));
    }
    let query = Query { method: &Method::HEAD, path: b"/a", catch_alls: false };
    assert_eq!(tables.index.search(TableId { tenant: None, host: None }, query).candidates, 1);
}

#[test]
fn the_closest_grant_owns_a_host_and_no_wildcard_covers_a_tenants_address() {
    let hosts = Hosts::new("Example.com");
    let [old, new] = [1, 2].map(|age| RouteTenant::new("t", age));
    hosts.add_user(&new, "x.b.example.com");
    hosts.set_claim(&new, "*.example.com", true);
    assert!(new.status_changed.notified().now_or_never().is_some());
    hosts.set_claim(&old, "*.example.com", true);
    hosts.set_claim(&new, "*.b.example.com", true);
    let owner = |header| hosts.ownership(&host_name(header));
    assert!(matches!(owner("x.A.example.com.:80"), Ownership::Tenant(id) if id == old.id));
    assert!(matches!(owner("x.b.example.com"), Ownership::Tenant(id) if id == new.id));
    assert!(matches!(owner("shop.example.com"), Ownership::Reserved));
    assert!(matches!(owner("[::1]"), Ownership::Unowned));
}
