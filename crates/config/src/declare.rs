//! Keys are declared once: the struct, its defaults, its reader and its reference all come from `section!`.

use crate::reader::{Fields, Reader};

/// One key of the config, for documentation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Key {
    /// The usual spelling. Any case is accepted.
    pub name: &'static str,
    /// The type of the key's value.
    pub kind: String,
    /// The default value, or empty if there is none.
    pub default: String,
    /// What the key does.
    pub description: &'static str,
}

/// Keys on one subject.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KeyGroup {
    /// The subject, as a heading.
    pub title: &'static str,
    /// The keys, in the order of their declaration.
    pub keys: Vec<Key>,
}

pub(crate) trait Section: Sized {
    fn keys() -> Vec<Key>;
    fn read_fields(fields: &mut Fields<'_>, reader: &mut Reader) -> Self;
}

macro_rules! or_default {
    () => {
        Default::default()
    };
    ($value:expr) => {
        $value
    };
}

/// Declares a struct whose fields are keys. Those after `derived` come from elsewhere than the file.
macro_rules! section {
    (
        $(#[$meta:meta])*
        pub struct $name:ident {
            $($(#[doc = $doc:literal])+ $key:literal => $field:ident: $type:ty $(= $default:expr)?,)*
        }
        $(derived { $($(#[$derived_meta:meta])* $derived:ident: $derived_type:ty,)* })?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct $name {
            $(#[doc = concat!("`", $key, "`:")] $(#[doc = $doc])+ pub $field: $type,)*
            $($($(#[$derived_meta])* pub $derived: $derived_type,)*)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: or_default!($($default)?),)* $($($derived: Default::default(),)*)? }
            }
        }

        impl $crate::declare::Section for $name {
            fn keys() -> Vec<$crate::Key> {
                use $crate::value::Value;
                let defaults = Self::default();
                vec![$($crate::Key {
                    name: $key,
                    kind: <$type>::kind(),
                    default: defaults.$field.show(),
                    description: concat!($($doc),+).trim(),
                },)*]
            }

            fn read_fields(fields: &mut $crate::reader::Fields<'_>, reader: &mut $crate::reader::Reader) -> Self {
                let mut section = Self::default();
                $(if let Some(value) = fields.take($key, reader) {
                    section.$field = value;
                })*
                section
            }
        }

        impl $crate::value::Value for $name {
            fn kind() -> String {
                "object".into()
            }

            fn read(node: &$crate::tree::Node, reader: &mut $crate::reader::Reader) -> Option<Self> {
                reader.object(node, <Self as $crate::declare::Section>::read_fields)
            }
        }
    };
}

/// Declares an enum that is written as one of a few words, in any case. With `else`, other words are only a warning.
macro_rules! choice {
    (
        $(#[$meta:meta])*
        pub enum $name:ident {
            $($(#[$variant_meta:meta])* $variant:ident = $word:literal $(| $alias:literal)*,)*
        }
        $(else $fallback:ident)?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_meta])* $variant,)*
        }

        impl $name {
            /// The usual spelling.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }

        impl $crate::value::Value for $name {
            fn kind() -> String {
                [$(concat!("`", $word, "`") $(, concat!("`", $alias, "`"))*),*].join(", ")
            }

            fn show(&self) -> String {
                self.as_str().into()
            }

            fn read(node: &$crate::tree::Node, reader: &mut $crate::reader::Reader) -> Option<Self> {
                let words = [$(($word, Self::$variant) $(, ($alias, Self::$variant))*),*];
                $crate::value::read_choice(node, reader, &words, or_default!($(Some(Self::$fallback))?))
            }
        }
    };
}
