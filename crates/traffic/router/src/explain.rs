//! Says which route a request would take, or why none.

use http::Method;
use meitner_tenancy::Tenant;

use crate::{
    RouteStatus, Router, TenantRouter,
    matching::{Found, Ownership, host_name},
    proxy::{Encoding, is_reserved},
    public::Builtin,
    route::Route,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Explanation {
    /// For people.
    pub summary: String,
    /// The winner's name, if there is one and the viewer may see it.
    pub route: Option<String>,
    /// The viewer's other routes whose path fits. Their host, methods or condition say why they lose.
    pub near_misses: Vec<RouteStatus>,
}

impl Router {
    /// `host` may have a port and `path` a query. A viewer is told nothing of other tenants' routes that a
    /// request would not show; `None` is an administrator.
    pub fn explain(&self, method: &Method, host: &str, path: &str, viewer: Option<&Tenant>) -> Explanation {
        let (encoding, host) = (Encoding::of(&self.0.settings), host_name(host));
        let path = path.split(['?', '#']).next().filter(|path| !path.is_empty()).unwrap_or("/");
        let matched = encoding.for_matching(path);
        if Builtin::at(&matched).is_some() {
            return Explanation {
                summary: format!("The router keeps {path} for itself."),
                ..Explanation::default()
            };
        }
        let may_see = |route: &Route| viewer.is_none_or(|viewer| viewer.name() == &*route.tenant.name);
        let mut winner = None;
        let summary = match self.0.find(&host, method, &matched) {
            Found::Rule(route, _) if may_see(&route) => {
                let (name, tenant) = (winner.insert(route.name.to_string()), &route.tenant.name);
                let forwarded_path = encoding.forwarded(&route, path, &matched);
                let outcome = if is_reserved(&forwarded_path) {
                    "but the answer is 404: the environment keeps"
                } else {
                    "and the function sees"
                };
                format!("Route {name} of tenant {tenant} wins, {outcome} the path {forwarded_path}.")
            }
            Found::Rule(..) => {
                let own = self.address_of(viewer.map_or("", Tenant::name));
                format!("A route of another tenant wins. Only your routes answer at {own}.")
            }
            Found::Undecided => {
                "503: the server is still loading routes that may win. Try again shortly.".into()
            }
            Found::OtherMethod => format!("405: a route has this path, but none takes {method}."),
            Found::Nothing if path == "/" && method == Method::GET => {
                "The router answers / itself, with 200.".into()
            }
            Found::Nothing => match self.0.tables.hosts.ownership(&host) {
                // To a tenant this would tell which others exist.
                Ownership::Reserved if viewer.is_none() => {
                    format!("404: {host} is the address of a namespace that is not a tenant.")
                }
                Ownership::Unowned if !self.0.settings.shared_table => format!(
                    "404: no tenant owns {host}, and the shared address is off. Use {}.",
                    self.address_of(viewer.map_or("TENANT", Tenant::name))
                ),
                _ => format!("404: no route that is served at {host} has the path {path}."),
            },
        };
        let mut near_misses =
            viewer.map(|viewer| TenantRouter::of(viewer).routes_for(&matched)).unwrap_or_default();
        near_misses.retain(|route| winner.as_ref() != Some(&route.name));
        Explanation { summary, route: winner, near_misses }
    }
}
