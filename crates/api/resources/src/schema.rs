//! What the fields of each kind are. The declaration of a type produces its description, so reading,
//! writing, admission and the CRDs cannot disagree.

/// The JSON type of a value.
#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Text,
    /// Standard base64.
    Bytes,
    Integer,
    Boolean,
    /// A string or a whole number, such as `100m` or `2`.
    Quantity,
    Timestamp,
    Condition,
    /// An object that is kept as it is: a pod spec, a container, a metric.
    Opaque,
    List(&'static Shape),
    Map(&'static Shape),
    Object(&'static Object),
}

#[derive(Debug)]
pub struct Object {
    /// The name of the Rust type.
    pub name: &'static str,
    pub properties: &'static [Property],
}

#[derive(Debug)]
pub struct Property {
    pub key: &'static str,
    pub doc: &'static str,
    pub shape: Shape,
    pub presence: Presence,
    pub rules: &'static [Rule],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// The schema demands the key.
    Required,
    /// Written even when zero, as Fission's clients do.
    Always,
    /// Omitted when zero.
    Optional,
}

/// A rule of the CRD schema for one value. On a list, value rules apply to each item.
#[derive(Clone, Copy, Debug)]
pub enum Rule {
    OneOf(&'static [&'static str]),
    Min(i64),
    Max(i64),
    /// A count, or a duration as a number or as text; in a map, each value. Fission and earlier releases stored
    /// negative ones, so an unchanged value passes, as in Kubernetes' validation ratcheting.
    NotNegative,
    /// A DNS-1123 label.
    Label,
    NotEmpty,
    /// A regular expression, and what it means in words.
    Pattern(&'static str, &'static str),
    /// A path that a trigger may claim, or the empty string.
    RoutePath,
    /// The same, or `/`.
    RoutePrefix,
    /// Stored when the key is absent.
    DefaultsTo(&'static str),
    Immutable,
    /// No item twice.
    Set,
    /// No two items with the same value under this key.
    KeyedBy(&'static str),
    /// A pod spec that stays off the host and chooses no ServiceAccount.
    SafePod,
    /// A container without extra privileges.
    SafeContainer,
}

impl Object {
    pub fn property(&self, key: &str) -> Option<&'static Property> {
        self.properties.iter().find(|property| property.key == key)
    }

    pub fn property_in_any_case(&self, key: &str) -> Option<&'static Property> {
        self.properties.iter().find(|property| property.key.eq_ignore_ascii_case(key))
    }
}

/// The choice that `word` is probably a slip for.
pub fn nearest<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.chars().take(64).collect::<String>().to_lowercase();
    choices
        .into_iter()
        .map(|choice| (strsim::normalized_damerau_levenshtein(&word, &choice.to_lowercase()), choice))
        .filter(|(likeness, _)| *likeness >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, choice)| choice)
}
