//! One declaration gives a type, its JSON form and its schema.

/// Declares structs. Each field reads `name: Type = Presence "jsonKey" [schema rules];`.
macro_rules! objects {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident {$(
            $(#[doc = $doc:literal])*
            pub $field:ident: $type:ty = $presence:ident $key:literal $([$($rule:expr),+])?;
        )*}
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $name {
            $($(#[doc = $doc])* pub $field: $type,)*
            /// Keys that this version does not know.
            pub extra: serde_json::Map<String, serde_json::Value>,
        }

        impl $crate::field::Field for $name {
            const SHAPE: $crate::schema::Shape = $crate::schema::Shape::Object(&$crate::schema::Object {
                name: stringify!($name),
                properties: &[$($crate::schema::Property {
                    key: $key,
                    doc: concat!($($doc),*),
                    shape: <$type as $crate::field::Field>::SHAPE,
                    presence: $crate::schema::Presence::$presence,
                    rules: &[$($($rule),+)?],
                }),*],
            });

            fn read(value: serde_json::Value) -> Result<Self, $crate::Violation> {
                let mut map = $crate::field::mapping(value)?;
                Ok(Self {
                    $($field: $crate::field::take(&mut map, $key)?,)*
                    // An emptied map would keep its 600-byte node.
                    extra: if map.is_empty() { serde_json::Map::new() } else { map },
                })
            }

            fn write(&self) -> serde_json::Value {
                let mut map = self.extra.clone();
                $($crate::field::put(&mut map, $key, $crate::schema::Presence::$presence, &self.$field);)*
                serde_json::Value::Object(map)
            }
        }

        json_form!($name);
    )*};
}

macro_rules! json_form {
    ($name:ident) => {
        impl $name {
            /// Reads the JSON form; the error names the field.
            pub fn from_json(value: serde_json::Value) -> Result<Self, $crate::Violation> {
                $crate::field::Field::read(value)
            }

            pub fn to_json(&self) -> serde_json::Value {
                $crate::field::Field::write(self)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                self.to_json().serialize(serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::from_json(serde::Deserialize::deserialize(deserializer)?)
                    .map_err(serde::de::Error::custom)
            }
        }
    };
}

/// Declares the kinds and their table. Each reads `Name(Spec, Status) = "plural" [short names] Scope;`.
macro_rules! kinds {
    ($(
        $(#[$meta:meta])*
        $name:ident($spec:ty, $status:ty) = $kind:literal $plural:literal [$($short:literal),*] $scope:ident;
    )*) => {
        /// Every kind of `fission.io/v1`.
        pub const KINDS: &[Kind] = &[$($name::KIND),*];
    $(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $name {
            pub metadata: ObjectMeta,
            pub spec: $spec,
            pub status: $status,
        }

        impl $name {
            pub const KIND: Kind = Kind {
                kind: $kind,
                plural: $plural,
                short_names: &[$($short),*],
                namespaced: <k8s_openapi::$scope as Scope>::NAMESPACED,
                spec: <$spec as Field>::SHAPE,
                status: <$status as Field>::SHAPE,
                review: |value| {
                    let object = $name::from_json(value)?;
                    Ok(Review { object: object.to_json(), violations: object.validate(), warnings: object.warnings() })
                },
            };

            /// Every reason not to act on this object. Cron text is left to `meitner-triggers`.
            pub fn validate(&self) -> Vec<Violation> {
                $crate::validate::violations(&Self::KIND, &self.metadata, self.spec.write(), self)
            }

            /// What is legal here but has no effect.
            pub fn warnings(&self) -> Vec<Violation> {
                $crate::warnings::warnings(&Self::KIND, &self.spec.write())
            }

            /// Empty if it has none, as is the namespace.
            pub fn name(&self) -> &str {
                self.metadata.name.as_deref().unwrap_or_default()
            }

            pub fn namespace(&self) -> &str {
                self.metadata.namespace.as_deref().unwrap_or_default()
            }
        }

        impl Field for $name {
            const SHAPE: Shape = Shape::Opaque;

            fn read(value: Value) -> Result<Self, Violation> {
                let mut map = mapping(value)?;
                Ok(Self {
                    metadata: take(&mut map, "metadata")?,
                    spec: take(&mut map, "spec")?,
                    status: take(&mut map, "status")?,
                })
            }

            fn write(&self) -> Value {
                let mut map = Map::new();
                map.insert("apiVersion".to_owned(), API_VERSION.into());
                map.insert("kind".to_owned(), $kind.into());
                put(&mut map, "metadata", Presence::Always, &self.metadata);
                put(&mut map, "spec", Presence::Always, &self.spec);
                put(&mut map, "status", Presence::Optional, &self.status);
                Value::Object(map)
            }
        }

        json_form!($name);

        impl k8s_openapi::Resource for $name {
            const API_VERSION: &str = API_VERSION;
            const GROUP: &str = GROUP;
            const KIND: &str = $kind;
            const VERSION: &str = VERSION;
            const URL_PATH_SEGMENT: &str = $plural;
            type Scope = k8s_openapi::$scope;
        }

        impl k8s_openapi::Metadata for $name {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    )*};
}
