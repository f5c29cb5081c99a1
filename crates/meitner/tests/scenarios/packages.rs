//! Code that is uploaded or built.

use meitner_testkit::{setup, zip};

#[tokio::test]
async fn an_archive_too_large_for_a_package_is_uploaded_and_served() {
    let platform = setup!().start_or_join().await;
    let tenant = platform.tenant("upload").await;
    tenant.environment("python", 0).await;
    let mut random = fastrand::Rng::with_seed(1);
    let data: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(300 << 10).collect();
    let code =
        "import pathlib\ndef total(): return str(sum(pathlib.Path(__file__).with_name('data').read_bytes()))";
    platform.setup.write("large.zip", zip(&[("app.py", code.as_bytes()), ("data", &data)]));

    tenant.cli("pkg create --name large --env python --deploy large.zip").await.ok();
    assert_eq!(tenant.get("packages/large").await["spec"]["deployment"]["type"], "url");
    tenant.cli("fn create --name total --pkg large --entrypoint app.total --url /total").await.ok();
    let total: u64 = data.iter().copied().map(u64::from).sum();
    assert_eq!(tenant.call("/total").await.ok(), total.to_string());
}

/// A source that brings version `vendored` of its dependency as a wheel, since a cluster may reach no index.
fn source(vendored: u32, required: u32) -> Vec<u8> {
    let folder = format!("greeting-{vendored}.dist-info");
    let wheel = zip(&[
        ("greeting.py", format!("TEXT = 'version {vendored}'").as_bytes()),
        (
            &format!("{folder}/METADATA"),
            format!("Metadata-Version: 2.1\nName: greeting\nVersion: {vendored}\n").as_bytes(),
        ),
        (&format!("{folder}/WHEEL"), b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
        (&format!("{folder}/RECORD"), b""),
    ]);
    zip(&[
        ("main.py", b"import greeting\ndef main(): return greeting.TEXT"),
        ("requirements.txt", format!("--no-index\n--find-links wheels\ngreeting=={required}\n").as_bytes()),
        (&format!("wheels/greeting-{vendored}-py3-none-any.whl"), &wheel),
    ])
}

#[tokio::test]
async fn source_is_built_and_neither_a_good_nor_a_failing_update_fails_a_call() {
    let platform = setup!().start_or_join().await;
    let tenant = platform.tenant("build").await;
    tenant.environment("python", 0).await;
    platform.setup.write("source.zip", source(1, 1));
    tenant.cli("pkg create --name app --env python --src source.zip").await.ok();
    tenant.cli("fn create --name app --pkg app --entrypoint main.main --url /app").await.ok();
    let load = tenant.load("/app").await;
    load.sees("version 1").await;

    platform.setup.write("source.zip", source(2, 2));
    tenant.cli("pkg update --name app --src source.zip").await.ok();
    load.sees("version 2").await;

    platform.setup.write("source.zip", source(3, 4));
    let said = tenant.cli("pkg update --name app --src source.zip").await.failed();
    assert!(said.contains("greeting==4"), "{said}");
    let status = tenant.get("packages/app").await["status"].take();
    assert_eq!(status["buildstatus"], "failed");
    assert!(status["buildlog"].as_str().unwrap().contains("greeting==4"), "{status}");
    load.stop_without_failure().await;
    assert_eq!(tenant.call("/app").await.ok(), "version 2");
}
