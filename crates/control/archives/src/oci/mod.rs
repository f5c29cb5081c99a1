//! Code in OCI images. The registry is spoken to here, not through a library, so that every
//! connection passes the [`Guard`](crate::Guard).

mod flatten;
mod registry;

use meitner_packaging::meter::Metered;
use meitner_resources::OciArchive;
use serde_json::Value;

use self::registry::{Reference, Registry};
use crate::{
    ArchiveError,
    download::Downloader,
    space::Space,
    spool::{Spooled, blocking, largest_archive},
};

const MAX_LAYERS: usize = 128;

/// The image's files, or those under its `subPath`, as a zip.
pub async fn pull(
    downloader: &Downloader<'_>,
    image: &OciArchive,
    space: &Space,
) -> Result<Spooled, ArchiveError> {
    let reference = Reference::parse(&image.image, &image.digest)?;
    let mut registry = Registry::open(downloader, &reference, &image.image_pull_secrets).await?;
    let mut manifest = registry.manifest(&reference.version).await?;
    if let Some(choices) = manifest["manifests"].as_array() {
        let digest = for_this_platform(choices).ok_or_else(|| unusable(image, "it lists no image"))?;
        manifest = registry.manifest(&digest).await?;
    }
    let described = manifest["layers"].as_array().filter(|layers| (1..=MAX_LAYERS).contains(&layers.len()));
    let mut layers: Vec<Spooled> = Vec::new();
    for layer in described.ok_or_else(|| unusable(image, "it must have 1 to 128 layers"))? {
        if layer["mediaType"].as_str().is_some_and(|media_type| media_type.ends_with("zstd")) {
            return Err(unusable(image, "zstd layers are not supported; push it with gzip"));
        }
        layers.push(registry.blob(layer["digest"].as_str().unwrap_or_default(), space).await?);
        if layers.iter().map(|layer| layer.size).sum::<u64>() > largest_archive() {
            return Err(ArchiveError::TooLarge(largest_archive()));
        }
    }
    let (zip, sub_path) =
        (tempfile::NamedTempFile::new_in(downloader.archives.scratch())?, image.sub_path.clone());
    let charge = space.charge_for_code();
    let (zip, charge) = blocking(move || {
        let meter = |bytes, files| charge.meter(bytes, files);
        match flatten::to_zip(&layers, &sub_path, Metered(zip.as_file(), &meter)) {
            Ok(()) => Ok((zip, Some(charge))),
            Err(error) => Err(charge.refusal().map_or(error, ArchiveError::from)),
        }
    })
    .await?;
    Ok(Spooled { charge, ..Spooled::adopt(zip.into_temp_path()).await? })
}

fn unusable(image: &OciArchive, why: &str) -> ArchiveError {
    ArchiveError::Source(format!("the image {} cannot be used: {why}", image.image))
}

fn for_this_platform(choices: &[Value]) -> Option<String> {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let native = choices
        .iter()
        .find(|it| it["platform"]["os"] == "linux" && it["platform"]["architecture"] == architecture);
    Some(native.or(choices.first())?["digest"].as_str()?.to_owned())
}
