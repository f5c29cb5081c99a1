//! Each language's first call. `tests/machine/first_calls.rs` has the other ways to a new instance.

use meitner_testkit::{Answer, LANGUAGES, setup};

#[tokio::test]
async fn each_language_answers_its_first_call() {
    let platform = setup!().start_or_join().await;
    for language in LANGUAGES {
        let tenant = platform.tenant(language).await;
        tenant.environment(language, 1).await;
        let code = tenant.answering(language, "first");
        tenant.cli(&format!("fn create --name f --env {language} {code} --url /f --method POST")).await.ok();
        assert_eq!(Answer::of(tenant.request("POST", "/f")).await.ok(), "first", "{language}");
    }
}
