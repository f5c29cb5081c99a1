//! `meitner route`

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, Command};
use meitner_control_api::Explanation;
use meitner_resources::{FunctionRef, GatewayParentRef, HttpTrigger};

use crate::{
    control::Route,
    flags::{self, Flags, changes, group, repeated, split_pair, switch, text, verb},
    objects::{self, object},
    output::printable,
    session::Session,
};

object!(HttpTrigger, "trigger", |it| {
    "METHOD" => it.methods().join(","),
    "URL" => it.path(),
    "FUNCTION(s)" => functions(&it.spec.function_ref),
    "HOST" => it.spec.host,
});

pub fn functions(reference: &FunctionRef) -> String {
    if !reference.is_weighted() {
        return reference.name.clone();
    }
    let weights = reference.function_weights.iter().map(|(name, weight)| format!("{name}:{weight}"));
    weights.collect::<Vec<_>>().join(" ")
}

/// The flags that `fn create` has too.
pub fn path_flags() -> [Arg; 3] {
    [
        text("url", "The whole path, such as /users/{id}"),
        text("prefix", "The start of the path").conflicts_with("url"),
        repeated("method", "An HTTP method").default_value("GET"),
    ]
}

fn settings() -> Vec<Arg> {
    let own = [
        repeated("function", "The function; name several with --weight"),
        repeated("weight", "Each function's share of the calls, in percent").value_delimiter(','),
        switch("keepprefix", "Pass the path on with the prefix"),
        text("host", "Match this Host header only"),
        switch("createingress", "Make an Ingress"),
        text("ingressrule", "The Ingress's HOST=PATH; - resets it"),
        changes("ingressannotation", "An annotation of the Ingress to set or remove; - removes all"),
        text("ingresstls", "The Ingress's TLS Secret; - resets it"),
        text("route-provider", "Make an Ingress or an HTTPRoute").value_parser(["ingress", "gateway"]),
        repeated("route-host", "A host name for it"),
        text("route-path", "Its path"),
        changes("route-annotation", "An annotation of it to set or remove"),
        text("route-tls", "Its TLS Secret (ingress)"),
        repeated("gateway", "A parent [NAMESPACE/]NAME (gateway)"),
    ];
    path_flags().into_iter().chain(own).collect()
}

pub fn command() -> Command {
    let by_function = || text("function", "Only the routes to this function");
    let url = Arg::new("URL").required(true).help("Such as http://shop.localhost:8888/hello, or a path");
    group("httptrigger", &["ht", "route"], "Routes from URLs to functions").subcommands([
        verb("create", "Add a route", settings())
            .arg(flags::name().required(false))
            .mut_arg("function", |function| function.required(true))
            .args(objects::save_flags()),
        verb("update", "Change a route", settings()).args([flags::name(), objects::no_wait_flag()]),
        objects::get_command("get"),
        objects::list_command().arg(by_function()),
        objects::delete_command()
            .arg(by_function().conflicts_with("name"))
            .mut_arg("name", |name| name.required(false).required_unless_present("function")),
        objects::wait_command(),
        verb(
            "explain",
            "Say which route takes a URL, or why none does",
            [url, text("method", "The HTTP method").default_value("GET")],
        ),
    ])
}

pub async fn run(verb: &str, session: &Session<'_>) -> Result<()> {
    let flags = session.flags;
    match verb {
        "create" if !flags.given("url") && !flags.given("prefix") => {
            bail!("give the route a --url or a --prefix")
        }
        "create" if !session.is_offline() => {
            let mut route =
                HttpTrigger { metadata: objects::new_metadata(session).await?, ..Default::default() };
            configure(flags, &mut route)?;
            refuse_duplicate(session, &route).await?;
            objects::create(session, &route).await
        }
        "list" if flags.given("function") => objects::print(flags, &routes_to_function(session).await?),
        "delete" if flags.given("function") => {
            let routes = routes_to_function(session).await?;
            ensure!(
                !routes.is_empty() || flags.is_on("ignorenotfound"),
                "no route leads to function '{}'",
                flags.text("function")
            );
            for route in routes {
                objects::delete::<HttpTrigger>(session, route.name()).await?;
            }
            Ok(())
        }
        "explain" => explain(session).await,
        _ => objects::run_with(verb, session, configure).await,
    }
}

/// Such a route could never answer, and a script that runs twice would pile them up under random names.
pub async fn refuse_duplicate(session: &Session<'_>, new: &HttpTrigger) -> Result<()> {
    let is_twin = |old: &&HttpTrigger| {
        (old.path(), old.prefix(), old.methods()) == (new.path(), new.prefix(), new.methods())
            && old.spec.host.eq_ignore_ascii_case(&new.spec.host)
    };
    match objects::fetch_all::<HttpTrigger>(session).await?.iter().find(is_twin) {
        Some(old) => bail!(
            "route '{}' already exists for {} {}; change it with {}",
            old.name(),
            new.methods().join(","),
            new.path(),
            session.suggest(&format!("route update --name {}", old.name())).await
        ),
        None => Ok(()),
    }
}

async fn routes_to_function(session: &Session<'_>) -> Result<Vec<HttpTrigger>> {
    let function = session.flags.text("function");
    let mut routes = objects::fetch_all::<HttpTrigger>(session).await?;
    routes.retain(|route| route.spec.function_ref.names().contains(&function.as_str()));
    Ok(routes)
}

pub fn set_path(flags: Flags, trigger: &mut HttpTrigger) {
    let absolute = |path: String| if path.starts_with('/') { path } else { format!("/{path}") };
    let spec = &mut trigger.spec;
    if let Some(url) = flags.get("url") {
        (spec.relative_url, spec.prefix) = (absolute(url), None);
    }
    if let Some(prefix) = flags.get("prefix") {
        (spec.relative_url, spec.prefix) = (String::new(), Some(absolute(prefix)));
    }
    let methods = flags.all("method").join(",").to_ascii_uppercase();
    if !methods.is_empty() {
        let distinct: std::collections::BTreeSet<&str> = methods.split(',').map(str::trim).collect();
        (spec.method, spec.methods) = (String::new(), distinct.into_iter().map(str::to_owned).collect());
    }
}

fn configure(flags: Flags, trigger: &mut HttpTrigger) -> Result<()> {
    set_path(flags, trigger);
    if flags.given("function") || flags.given("weight") {
        trigger.spec.function_ref = function_reference(flags.all("function"), &flags.all("weight"))?;
    }
    flags.set("keepprefix", &mut trigger.spec.keep_prefix);
    flags.set("host", &mut trigger.spec.host);
    set_ingress(flags, trigger)?;
    set_route_config(flags, trigger)
}

fn function_reference(functions: Vec<String>, weights: &[String]) -> Result<FunctionRef> {
    if let [function] = &functions[..]
        && weights.is_empty()
    {
        return Ok(FunctionRef::by_name(function));
    }
    ensure!(functions.len() == weights.len(), "give one --weight for each --function");
    let percent = |weight: &String| {
        weight
            .trim()
            .parse::<u8>()
            .map(i64::from)
            .with_context(|| format!("--weight {weight} is not a number from 0 to 100"))
    };
    let weights = weights.iter().map(percent).collect::<Result<Vec<_>>>()?;
    let reference = FunctionRef::by_weights(functions.into_iter().zip(weights).collect());
    ensure!(reference.function_weights.values().sum::<i64>() == 100, "the weights must add up to 100");
    Ok(reference)
}

fn set_ingress(flags: Flags, trigger: &mut HttpTrigger) -> Result<()> {
    let path = trigger.path().to_owned();
    flags.set("createingress", &mut trigger.spec.create_ingress);
    let ingress = &mut trigger.spec.ingress_config;
    match flags.get::<String>("ingressrule").as_deref() {
        Some("-") => (ingress.host, ingress.path) = ("*".to_owned(), path),
        Some(rule) => (ingress.host, ingress.path) = split_pair("ingressrule", rule, '=')?,
        None => {}
    }
    match &flags.all("ingressannotation")[..] {
        [] => {}
        [only] if only == "-" => ingress.annotations.clear(),
        _ => flags.merge("ingressannotation", &mut ingress.annotations)?,
    }
    if let Some(secret) = flags.get::<String>("ingresstls") {
        ingress.tls = if secret == "-" { String::new() } else { secret };
    }
    Ok(())
}

fn set_route_config(flags: Flags, trigger: &mut HttpTrigger) -> Result<()> {
    if !flags.given("route-provider") && trigger.spec.route_config.is_none() {
        let settings = ["route-host", "route-path", "route-annotation", "route-tls", "gateway"];
        return flags.refuse(&settings, "needs --route-provider");
    }
    let config = trigger.spec.route_config.get_or_insert_default();
    flags.set("route-provider", &mut config.provider);
    flags.set("route-path", &mut config.path);
    flags.set("route-tls", &mut config.tls);
    flags.merge("route-annotation", &mut config.annotations)?;
    if flags.given("route-host") {
        config.hostnames = flags.all("route-host");
    }
    if flags.given("gateway") {
        let parent = |parent: &String| {
            let (namespace, name) = parent.split_once('/').unwrap_or(("", parent));
            GatewayParentRef { namespace: namespace.to_owned(), name: name.to_owned(), ..Default::default() }
        };
        config.gateway.get_or_insert_default().parent_refs =
            flags.all("gateway").iter().map(parent).collect();
    }
    Ok(())
}

async fn explain(session: &Session<'_>) -> Result<()> {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.append_pair("method", &session.flags.text("method").to_ascii_uppercase());
    query.append_pair("url", &session.flags.text("URL"));
    let route = Route::server(&format!("/explain?{}", query.finish()), &session.namespace().await?);
    let explanation: Explanation = session.control().await?.get(&route).await?;
    explanation.lines.iter().for_each(|line| say!("{}", printable(line)));
    ensure!(explanation.matched, "no route takes this request");
    Ok(())
}
