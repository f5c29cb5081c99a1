//! The files of `console/`, embedded.

use axum::{Router, routing::get};
use http::header::CONTENT_TYPE;

macro_rules! embed {
    ($($path:literal),* $(,)?) => {
        [$(($path, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../console/", $path)))),*]
    };
}

const FILES: &[(&str, &str)] = &embed![
    "index.html",
    "icon.svg",
    "styles/theme.css",
    "styles/layout.css",
    "styles/parts.css",
    "api.js",
    "dom.js",
    "format.js",
    "history.js",
    "live.js",
    "main.js",
    "pages/function.js",
    "pages/package.js",
    "pages/sign-in.js",
    "pages/tenant.js",
    "pages/tenants.js",
    "parts/basics.js",
    "parts/build-log.js",
    "parts/charts.js",
    "parts/diagnosis.js",
    "parts/lifecycle.js",
    "parts/log-tail.js",
    "parts/object-tables.js",
    "parts/table.js",
    "parts/test-form.js",
];

pub fn routes() -> Router {
    FILES.iter().fold(Router::new(), |router, &(path, text)| {
        let content_type = match path.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/javascript; charset=utf-8",
        };
        let address = format!("/{}", path.trim_end_matches("index.html"));
        router.route(&address, get(async move || ([(CONTENT_TYPE, content_type)], text)))
    })
}
