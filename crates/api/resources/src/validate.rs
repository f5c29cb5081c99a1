//! The rules beyond the schema: those of Fission's webhook and CLI.

use serde_json::Value;

use crate::admit::{self, matches, not_one_of};
use crate::cross_field::{items, text};
use crate::pod_safety::{check_pod_lists, is_misnamed_runtime};
use crate::*;

pub(crate) trait Rules {
    fn check(&self, checker: &mut Checker);
}

pub(crate) struct Checker<'a> {
    metadata: &'a ObjectMeta,
    found: Vec<Violation>,
}

pub(crate) fn violations(
    kind: &Kind,
    metadata: &ObjectMeta,
    mut spec: Value,
    object: &dyn Rules,
) -> Vec<Violation> {
    let mut checker = Checker { metadata, found: Vec::new() };
    checker.name(kind);
    // A stored object keeps working with the values that were admitted at the time.
    let stored = metadata.uid.is_some().then(|| spec.clone());
    let mut by_schema = Vec::new();
    admit::check(kind.spec, &mut spec, stored.as_ref(), "spec", &mut by_schema);
    let named = checker.found.len();
    object.check(&mut checker);
    // Where both refuse a field, the kind's own rule is the narrower.
    by_schema.retain(|violation| checker.found.iter().all(|other| other.field != violation.field));
    checker.found.splice(named..named, by_schema);
    checker.found
}

impl Checker<'_> {
    fn refuse(&mut self, field: &str, message: impl Into<String>) {
        self.found.push(Violation::new(field, message));
    }

    fn require(&mut self, holds: bool, field: &str, message: &str) {
        if !holds {
            self.refuse(field, message);
        }
    }

    fn label(&mut self, name: &str, field: &str) {
        if let Err(message) = check_label(name) {
            self.refuse(field, message);
        }
    }

    fn name(&mut self, kind: &Kind) {
        // References are labels, so an object of these kinds with any other name could not be used.
        let referable = matches!(kind.kind, "Environment" | "Package" | "Function");
        match &self.metadata.name {
            None => {
                self.require(self.metadata.generate_name.is_some(), "metadata.name", "is required; add it")
            }
            Some(name) if referable || !is_subdomain(name) => self.label(name, "metadata.name"),
            Some(_) => {}
        }
        if let Some(namespace) = self.own_namespace() {
            self.label(&namespace, "metadata.namespace");
        }
    }

    fn own_namespace(&self) -> Option<String> {
        self.metadata.namespace.clone().filter(|namespace| !namespace.is_empty())
    }

    fn same_namespace(&mut self, namespace: &str, field: &str) {
        if let Some(own) = self.own_namespace().filter(|own| !namespace.is_empty() && own != namespace) {
            let message =
                format!("is {namespace:?}, but references cannot leave their namespace; use {own:?}");
            self.refuse(field, message);
        }
    }

    fn pod(&mut self, pod: Option<&Value>, field: &str) {
        if let Some(pod) = pod {
            check_pod_lists(pod, field, &mut self.found);
        }
    }

    fn function_ref(&mut self, reference: &FunctionRef) {
        if !reference.is_weighted() {
            return;
        }
        const FIELD: &str = "spec.functionref.functionweights";
        let weights = &reference.function_weights;
        self.require(
            weights.values().any(|weight| *weight > 0),
            FIELD,
            "needs a function with a weight above 0",
        );
        for (name, weight) in weights {
            self.label(name, FIELD);
            self.require(*weight >= 0, &format!("{FIELD}.{name}"), "must be 0 or more");
        }
    }

    fn archive(&mut self, archive: &Archive, path: &str) {
        let field = |key: &str| format!("{path}.{key}");
        let (literal, url) = (!archive.literal.is_empty(), !archive.url.is_empty());
        let too_big = "is over 256 KiB; upload the archive and give its url";
        self.require(archive.literal.len() <= LITERAL_LIMIT, &field("literal"), too_big);
        let alone = !literal || (!url && archive.oci.is_none());
        self.require(alone, &field("literal"), "cannot be set together with url or oci; keep one");
        let Some(oci) = &archive.oci else {
            return self.require(archive.type_ != "oci", &field("oci"), "is required for type oci; add it");
        };
        let one_digest = oci.digest.is_empty() || !oci.image.contains('@');
        self.require(one_digest, &field("oci.digest"), "is given in image too; remove one");
        let clean =
            oci.sub_path.is_empty() || oci.sub_path.split('/').all(|part| !matches!(part, "" | "." | ".."));
        self.require(
            clean,
            &field("oci.subPath"),
            "must be a relative folder without . or .., such as app/src",
        );
    }
}

impl Rules for Environment {
    fn check(&self, checker: &mut Checker) {
        let runtime = &self.spec.runtime;
        checker.require(
            !runtime.image.is_empty(),
            "spec.runtime.image",
            "is empty; name the runtime's image",
        );
        checker.pod(runtime.podspec.as_ref(), "spec.runtime.podspec");
        checker.pod(self.spec.builder.podspec.as_ref(), "spec.builder.podspec");
        let name = self.metadata.name.as_deref().unwrap_or_default();
        for (index, container) in runtime.podspec.iter().flat_map(|pod| items(pod, "containers")).enumerate()
        {
            if is_misnamed_runtime(container, &runtime.image, name) {
                let message = format!("runs the runtime's image; name it {name:?}, or give it a command");
                checker.refuse(&format!("spec.runtime.podspec.containers[{index}].name"), message);
            }
        }
    }
}

impl Rules for Package {
    fn check(&self, checker: &mut Checker) {
        let spec = &self.spec;
        checker.require(
            !spec.environment.name.is_empty(),
            "spec.environment.name",
            "is empty; name an Environment",
        );
        checker.same_namespace(&spec.environment.namespace, "spec.environment.namespace");
        checker.archive(&spec.source, "spec.source");
        checker.archive(&spec.deployment, "spec.deployment");
        checker.require(
            spec.source.oci.is_none(),
            "spec.source.oci",
            "cannot be built; move it to deployment",
        );
    }
}

impl Rules for Function {
    fn check(&self, checker: &mut Checker) {
        let spec = &self.spec;
        if self.executor_type() != ExecutorType::Container {
            let (environment, package) = (self.environment_name(), self.package_name());
            checker.require(
                !environment.is_empty(),
                "spec.environment.name",
                "is empty; name an Environment",
            );
            checker.require(!package.is_empty(), "spec.package.packageref.name", "is empty; name a Package");
        } else if let Some(pod) = &spec.podspec {
            let has_image =
                items(pod, "containers").iter().any(|container| !text(container, "image").is_empty());
            checker.require(has_image, "spec.podspec.containers", "has no container with an image; add one");
        }
        checker.same_namespace(&spec.environment.namespace, "spec.environment.namespace");
        checker.same_namespace(&spec.package.package_ref.namespace, "spec.package.packageref.namespace");
        for (key, references) in [("secrets", &spec.secrets), ("configmaps", &spec.configmaps)] {
            for (index, reference) in references.iter().enumerate() {
                checker.same_namespace(&reference.namespace, &format!("spec.{key}[{index}].namespace"));
            }
        }
        checker.pod(spec.podspec.as_ref(), "spec.podspec");
        if let Some(streaming) = &spec.streaming {
            let longest = streaming.max_duration_seconds;
            let ordered = longest <= 0 || longest >= streaming.idle_timeout_seconds;
            checker.require(
                ordered,
                "spec.streaming.maxDurationSeconds",
                "is below idleTimeoutSeconds; raise it",
            );
        }
        if let Some(tool) = &spec.tool {
            checker.require(
                !tool.description.trim().is_empty(),
                "spec.tool.description",
                "is empty; describe the tool",
            );
            let typed = tool.input_schema.as_ref().is_none_or(|schema| !schema["type"].is_null());
            checker.require(typed, "spec.tool.inputSchema", "has no type; add type: object");
        }
    }
}

impl Rules for HttpTrigger {
    fn check(&self, checker: &mut Checker) {
        checker.function_ref(&self.spec.function_ref);
        let Some(cors) = &self.spec.cors_config else { return };
        for (index, origin) in cors.allow_origins.iter().enumerate() {
            if !matches(r"^(\*|[A-Za-z][A-Za-z0-9+.-]*://[!-~&&[^/?#@]]+)$", origin) {
                let message =
                    format!("is {origin:?}; use * or an origin without a path, such as https://example.com");
                checker.refuse(&format!("spec.corsConfig.allowOrigins[{index}]"), message);
            }
        }
        if !cors.max_age.is_empty()
            && let Err(error) = parse_go_duration(&cors.max_age)
        {
            checker.refuse("spec.corsConfig.maxAge", error.to_string());
        }
    }
}

impl Rules for TimeTrigger {
    fn check(&self, checker: &mut Checker) {
        checker.function_ref(&self.spec.function_ref);
    }
}

impl Rules for KubernetesWatchTrigger {
    fn check(&self, checker: &mut Checker) {
        checker.function_ref(&self.spec.function_ref);
        checker.same_namespace(&self.spec.namespace, "spec.namespace");
        let is_word = |word: &str| matches("^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$", word);
        for (key, value) in &self.spec.label_selector {
            let (prefix, name) =
                key.split_once('/').map_or((None, &**key), |(prefix, name)| (Some(prefix), name));
            if !(prefix.is_none_or(is_subdomain) && is_word(name) && (value.is_empty() || is_word(value))) {
                let message = format!(
                    "{key:?}: {value:?} is not a label; use up to 63 letters, digits and -_. in each"
                );
                checker.refuse("spec.labelselector", message);
            }
        }
    }
}

impl Rules for MessageQueueTrigger {
    fn check(&self, checker: &mut Checker) {
        const KEDA_QUEUES: &[&str] = &[
            "kafka",
            "aws-sqs-queue",
            "aws-kinesis-stream",
            "gcp-pubsub",
            "stan",
            "nats-jetstream",
            "rabbitmq",
            "redis",
        ];
        let spec = &self.spec;
        checker.function_ref(&spec.function_ref);
        let keda = spec.mqt_kind == "keda";
        let queues = if keda { KEDA_QUEUES } else { &["kafka"] };
        if !queues.contains(&spec.message_queue_type.as_str()) {
            checker.refuse("spec.messageQueueType", not_one_of(&spec.message_queue_type, queues));
        }
        let is_topic = |topic| keda || matches("^[A-Za-z0-9][-A-Za-z0-9_.]{0,247}[A-Za-z0-9]$", topic);
        let cure = "must be 2 to 249 letters, digits and -_. with a letter or digit at both ends";
        checker.require(is_topic(&spec.topic), "spec.topic", cure);
        checker.require(
            spec.response_topic.is_empty() || is_topic(&spec.response_topic),
            "spec.respTopic",
            cure,
        );
        if let Some(pod) = &spec.podspec {
            crate::pod_safety::check_pod_level(pod, "spec.podspec", &mut checker.found);
        }
        checker.pod(spec.podspec.as_ref(), "spec.podspec");
    }
}

impl Rules for CanaryConfig {
    fn check(&self, checker: &mut Checker) {
        let spec = &self.spec;
        checker.require(!spec.trigger.is_empty(), "spec.trigger", "is empty; name an HTTPTrigger");
        checker.label(&spec.new_function, "spec.newfunction");
        checker.label(&spec.old_function, "spec.oldfunction");
        let differ = spec.new_function != spec.old_function;
        checker.require(differ, "spec.newfunction", "is the same as oldfunction; name two functions");
        checker.require(spec.weight_increment > 0, "spec.weightincrement", "must be 1 or more, such as 20");
        checker.require(
            (0..=100).contains(&spec.failure_threshold),
            "spec.failurethreshold",
            "must be from 0 to 100",
        );
        match parse_go_duration(&spec.duration) {
            Ok(step) => checker.require(!step.is_zero(), "spec.duration", "must be above zero, such as 2m"),
            Err(error) => checker.refuse("spec.duration", error.to_string()),
        }
    }
}

impl Rules for FissionTenant {
    /// The schema has every rule of this kind.
    fn check(&self, _: &mut Checker) {}
}
