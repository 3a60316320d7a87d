//! ARM's enums, to which Azure adds values at any time.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Name, model::Field};

/// The values of one of ARM's enums that this crate knows.
pub trait KnownValues: Copy + Eq + 'static {
    /// Every known value.
    const ALL: &'static [Self];

    /// The value as ARM's specification spells it.
    fn as_str(self) -> &'static str;
}

/// A field that holds one of ARM's enums. It may be absent, or have a value that `T` lacks.
///
/// Azure varies the case of these values, so they compare without case. The spelling that was read is the one written back.
#[derive(Clone, PartialEq, Eq)]
pub struct Extensible<T>(Value<T>);

#[derive(Clone)]
enum Value<T> {
    Absent,
    /// Spelt as in the specification, which is the usual case and needs no allocation.
    Canonical(T),
    Spelt(Name, Option<T>),
}

impl<T: PartialEq> PartialEq for Value<T> {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Absent, Self::Absent) => true,
            (Self::Spelt(left, None), Self::Spelt(right, None)) => left == right,
            (
                Self::Canonical(left) | Self::Spelt(_, Some(left)),
                Self::Canonical(right) | Self::Spelt(_, Some(right)),
            ) => left == right,
            _ => false,
        }
    }
}

impl<T: Eq> Eq for Value<T> {}

impl<T: KnownValues> Extensible<T> {
    /// The value, unless it is absent or unknown.
    pub fn known(&self) -> Option<T> {
        match self.0 {
            Value::Absent => None,
            Value::Canonical(value) => Some(value),
            Value::Spelt(_, value) => value,
        }
    }

    /// Whether the field has no value at all.
    pub fn is_absent(&self) -> bool {
        matches!(self.0, Value::Absent)
    }

    /// The value as it was spelt. Empty if it is absent.
    pub fn as_str(&self) -> &str {
        match &self.0 {
            Value::Absent => "",
            Value::Canonical(value) => value.as_str(),
            Value::Spelt(text, _) => text.as_str(),
        }
    }
}

impl<T> Default for Extensible<T> {
    fn default() -> Self {
        Self(Value::Absent)
    }
}

impl<T: KnownValues> From<T> for Extensible<T> {
    fn from(value: T) -> Self {
        Self(Value::Canonical(value))
    }
}

impl<T: KnownValues> From<&str> for Extensible<T> {
    fn from(text: &str) -> Self {
        let known = T::ALL.iter().copied().find(|value| value.as_str().eq_ignore_ascii_case(text));
        Self(match known {
            Some(value) if value.as_str() == text => Value::Canonical(value),
            None if text.is_empty() => Value::Absent,
            _ => Value::Spelt(text.into(), known),
        })
    }
}

impl<T: KnownValues> PartialEq<T> for Extensible<T> {
    fn eq(&self, other: &T) -> bool {
        self.known() == Some(*other)
    }
}

impl<T: KnownValues> Field for Extensible<T> {
    fn is_unset(&self) -> bool {
        self.is_absent()
    }
}

impl<T: KnownValues> fmt::Display for Extensible<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

impl<T: KnownValues> fmt::Debug for Extensible<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

impl<T: KnownValues> Serialize for Extensible<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de, T: KnownValues> Deserialize<'de> for Extensible<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(String::deserialize(deserializer)?.as_str().into())
    }
}

/// Declares the known values of ARM's enums. Each is given with its spelling, which is also its documentation.
macro_rules! enums {
    ($($(#[$meta:meta])* $name:ident { $($variant:ident = $text:literal,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
        pub enum $name {
            $(#[doc = concat!("`", $text, "`.")] #[serde(rename = $text)] $variant,)*
        }

        impl $name {
            /// The value as ARM's specification spells it.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }

        impl $crate::KnownValues for $name {
            const ALL: &'static [Self] = &[$(Self::$variant,)*];

            fn as_str(self) -> &'static str {
                self.as_str()
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.as_str().fmt(f)
            }
        }
    )*};
}

enums! {
    /// How the last operation on a resource went, or what the present one is doing.
    ProvisioningState {
        Creating = "Creating",
        Updating = "Updating",
        Migrating = "Migrating",
        Deleting = "Deleting",
        Succeeded = "Succeeded",
        Failed = "Failed",
        Canceled = "Canceled",
    }
}

impl Extensible<ProvisioningState> {
    /// Whether an operation is running. By ARM's contract that is so in any state but the three final ones.
    pub fn is_in_progress(&self) -> bool {
        use ProvisioningState::{Canceled, Failed, Succeeded};
        !self.is_absent() && !matches!(self.known(), Some(Succeeded | Failed | Canceled))
    }
}
