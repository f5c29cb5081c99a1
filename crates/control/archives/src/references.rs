//! Which archives Packages name.

use meitner_resources::API_VERSION;
use serde_json::Value;

use crate::{ArchiveError, ArchiveId, Archives};

pub struct Reference {
    pub id: ArchiveId,
    pub namespace: String,
    /// Of the spec folder that the Package was applied from.
    pub spec_uid: Option<String>,
}

fn references_of(package: &Value) -> impl Iterator<Item = Reference> {
    let metadata = &package["metadata"];
    ["source", "deployment"].into_iter().filter_map(move |field| {
        Some(Reference {
            id: ArchiveId::in_url(package["spec"][field]["url"].as_str()?)?,
            namespace: metadata["namespace"].as_str().unwrap_or_default().to_owned(),
            spec_uid: metadata["annotations"]["fission-uid"]
                .as_str()
                .filter(|uid| !uid.is_empty())
                .map(str::to_owned),
        })
    })
}

impl Archives {
    /// In one namespace, or in all. An error means that the list may be incomplete.
    pub(crate) async fn references(&self, namespace: Option<&str>) -> Result<Vec<Reference>, ArchiveError> {
        let scope = namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        let (mut references, mut next) = (Vec::new(), String::new());
        loop {
            let query =
                url::form_urlencoded::Serializer::new(String::new()).append_pair("continue", &next).finish();
            let path = format!("/apis/{API_VERSION}{scope}/packages?limit=50&{query}");
            let page = self.get(&path).await?.unwrap_or_default();
            let packages = page["items"]
                .as_array()
                .ok_or_else(|| ArchiveError::Backend("packages are not served".to_owned()))?;
            references.extend(packages.iter().flat_map(references_of));
            match page["metadata"]["continue"].as_str() {
                Some(token) if !token.is_empty() => next = token.to_owned(),
                _ => return Ok(references),
            }
        }
    }
}
