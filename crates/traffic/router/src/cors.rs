//! A trigger's `corsConfig`, with its header values made once.

use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};
use meitner_resources::CorsConfig;

use crate::{Body, response, upstream::tokens};

const ANY: HeaderValue = HeaderValue::from_static("*");

pub(crate) struct Cors {
    origins: Vec<String>,
    on_preflights: Vec<(HeaderName, HeaderValue)>,
    on_responses: Vec<(HeaderName, HeaderValue)>,
}

impl Cors {
    pub fn new(config: &CorsConfig, trigger_methods: &[&str]) -> Result<Self, String> {
        let methods = if config.allow_methods.is_empty() {
            trigger_methods.join(", ")
        } else {
            config.allow_methods.join(", ")
        };
        let credentials = if config.allow_credentials { "true" } else { "" };
        let max_age = config.max_age().map(|age| age.as_secs().to_string()).unwrap_or_default();
        let on_preflights = fields(&[
            (header::ACCESS_CONTROL_ALLOW_METHODS, &methods),
            (header::ACCESS_CONTROL_ALLOW_HEADERS, &config.allow_headers.join(", ")),
            (header::ACCESS_CONTROL_ALLOW_CREDENTIALS, credentials),
            (header::ACCESS_CONTROL_MAX_AGE, &max_age),
        ])?;
        let on_responses = fields(&[
            (header::ACCESS_CONTROL_EXPOSE_HEADERS, &config.expose_headers.join(", ")),
            (header::ACCESS_CONTROL_ALLOW_CREDENTIALS, credentials),
        ])?;
        Ok(Self { origins: config.allow_origins.clone(), on_preflights, on_responses })
    }

    /// The value for `Access-Control-Allow-Origin`, if the request's origin is listed.
    pub fn allowed_origin(&self, request: &HeaderMap) -> Option<HeaderValue> {
        let origin = request.get(header::ORIGIN)?;
        if self.origins.iter().any(|listed| listed == "*") {
            return Some(ANY);
        }
        let listed =
            self.origins.iter().any(|listed| listed.as_bytes().eq_ignore_ascii_case(origin.as_bytes()));
        listed.then(|| origin.clone())
    }

    pub fn preflight(&self, request: &HeaderMap) -> Response<Body> {
        let Some(origin) = self.allowed_origin(request) else {
            return response::text(StatusCode::FORBIDDEN, "this origin is not in the route's allowOrigins\n");
        };
        let mut response = Response::new(Body::default());
        *response.status_mut() = StatusCode::NO_CONTENT;
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().extend(self.on_preflights.iter().cloned());
        response
    }

    pub fn decorate(&self, allowed_origin: Option<HeaderValue>, response: &mut HeaderMap) {
        if let Some(origin) = allowed_origin {
            response.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
            response.extend(self.on_responses.iter().cloned());
        } else if self.origins.is_empty() {
            let names = response.keys().filter(|name| name.as_str().starts_with("access-control-"));
            for name in names.cloned().collect::<Vec<_>>() {
                response.remove(name);
            }
        }
    }
}

fn fields(all: &[(HeaderName, &str)]) -> Result<Vec<(HeaderName, HeaderValue)>, String> {
    let field = |(name, text): &(HeaderName, &str)| match HeaderValue::from_str(text) {
        Ok(value) => Ok((name.clone(), value)),
        Err(_) => {
            Err(format!("spec.corsConfig: {text:?} cannot be sent as {name}; remove its control characters"))
        }
    };
    all.iter().filter(|(_, text)| !text.is_empty()).map(field).collect()
}

/// Adds what every public response carries.
pub(crate) fn add_safe_defaults(response: &mut HeaderMap) {
    response.entry(header::X_CONTENT_TYPE_OPTIONS).or_insert(const { HeaderValue::from_static("nosniff") });
    let varies =
        |value: &HeaderValue| tokens(value.as_bytes()).any(|name| name.eq_ignore_ascii_case(b"origin"));
    if response.get(header::ACCESS_CONTROL_ALLOW_ORIGIN) != Some(&ANY)
        && !response.get_all(header::VARY).iter().any(varies)
    {
        response.append(header::VARY, const { HeaderValue::from_static("Origin") });
    }
}
