//! The spec of an HTTPTrigger.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::schema::Rule::{self, Max, Min, NotNegative, OneOf, Pattern, RoutePath, RoutePrefix, Set};
use crate::{FunctionRef, HttpTrigger, parse_go_duration};

const METHODS_OR_NONE: &[&str] =
    &["", "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "CONNECT", "OPTIONS", "TRACE"];
pub const HTTP_METHODS: &[&str] = METHODS_OR_NONE.split_at(1).1;

const HOST: Rule = Pattern(
    r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)?$",
    "a lower-case host name without a scheme or port, such as api.example.com",
);
const WILDCARD_HOST: Rule = Pattern(
    r"^(\*|(\*\.)?[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)?$",
    "a lower-case host name such as api.example.com, *.example.com or *",
);
const ABSOLUTE: Rule = Pattern("^(/.*)?$", "a path that starts with /");

objects! {
    pub struct HttpTriggerSpec {
        pub function_ref: FunctionRef = Required "functionref";
        /// The whole path, with {name} and {name:regexp} templates.
        pub relative_url: String = Always "relativeurl" [RoutePath];
        /// The start of the path. It wins over relativeurl.
        pub prefix: Option<String> = Optional "prefix" [RoutePrefix];
        /// Forward the path with the prefix still on.
        pub keep_prefix: bool = Optional "keepPrefix";
        pub methods: Vec<String> = Optional "methods" [OneOf(HTTP_METHODS), Set];
        /// One more method.
        pub method: String = Always "method" [OneOf(METHODS_OR_NONE)];
        /// Match this Host header only.
        pub host: String = Always "host" [HOST];
        pub create_ingress: bool = Always "createingress";
        pub ingress_config: IngressConfig = Always "ingressconfig";
        pub route_config: Option<RouteConfig> = Optional "routeConfig";
        pub cors_config: Option<CorsConfig> = Optional "corsConfig";
    }

    pub struct IngressConfig {
        pub annotations: BTreeMap<String, String> = Always "annotations";
        pub path: String = Always "path" [ABSOLUTE];
        pub host: String = Always "host" [WILDCARD_HOST];
        pub tls: String = Always "tls";
    }

    pub struct RouteConfig {
        pub provider: String = Required "provider" [OneOf(&["ingress", "gateway"])];
        pub hostnames: Vec<String> = Optional "hostnames" [Set];
        pub path: String = Optional "path" [ABSOLUTE];
        pub annotations: BTreeMap<String, String> = Optional "annotations";
        pub tls: String = Optional "tls";
        pub gateway: Option<GatewayConfig> = Optional "gateway";
    }

    pub struct GatewayConfig {
        pub parent_refs: Vec<GatewayParentRef> = Optional "parentRefs";
    }

    pub struct GatewayParentRef {
        pub name: String = Required "name";
        pub namespace: String = Optional "namespace";
        pub section_name: String = Optional "sectionName";
        pub port: i64 = Optional "port" [Min(1), Max(65535)];
    }

    pub struct CorsConfig {
        /// Each is * or scheme://host with an optional port.
        pub allow_origins: Vec<String> = Optional "allowOrigins" [Set];
        /// The trigger's methods if empty.
        pub allow_methods: Vec<String> = Optional "allowMethods" [Set];
        pub allow_headers: Vec<String> = Optional "allowHeaders" [Set];
        pub expose_headers: Vec<String> = Optional "exposeHeaders" [Set];
        pub allow_credentials: bool = Optional "allowCredentials";
        /// A duration such as 10m.
        pub max_age: String = Optional "maxAge" [NotNegative];
    }
}

impl HttpTrigger {
    /// The hosts that it names for its Ingress or HTTPRoute, apart from `spec.host`.
    pub fn exposed_hosts(&self) -> impl Iterator<Item = &str> {
        let hosts = match &self.spec.route_config {
            Some(config) => &config.hostnames[..],
            None if self.spec.create_ingress => std::slice::from_ref(&self.spec.ingress_config.host),
            None => &[],
        };
        hosts.iter().map(String::as_str).filter(|host| !matches!(*host, "" | "*"))
    }

    /// `methods` and `method` together, sorted, each once. With none, the route matches nothing.
    pub fn methods(&self) -> Vec<&str> {
        let all = self.spec.methods.iter().chain([&self.spec.method]);
        let mut methods: Vec<&str> = all.map(String::as_str).filter(|method| !method.is_empty()).collect();
        methods.sort_unstable();
        methods.dedup();
        methods
    }

    /// The prefix, if this is a prefix route.
    pub fn prefix(&self) -> Option<&str> {
        self.spec.prefix.as_deref().filter(|prefix| !prefix.is_empty())
    }

    /// The prefix, or else the path template.
    pub fn path(&self) -> &str {
        self.prefix().unwrap_or(&self.spec.relative_url)
    }
}

impl CorsConfig {
    /// `None` if unset or invalid; `validate` reports the latter.
    pub fn max_age(&self) -> Option<Duration> {
        parse_go_duration(&self.max_age).ok()
    }
}
