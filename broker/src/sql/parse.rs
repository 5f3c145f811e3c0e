//! Reads a condition, all of it, or says where it cannot.
//!
//! The tokens are `sqlparser`'s. Its expression parser is not used: it has no CONTAINS, takes properties such
//! as `interval` for syntax, and builds a chain as deep as it is long, whatever its recursion limit.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use sqlparser::dialect::Dialect;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

use super::{Condition, Expr, Number, Place, Slot};
use crate::Error;
use crate::filter::shown;

/// Of parentheses, NOTs and signs within each other.
pub(super) const MAX_DEPTH: usize = 100;
const PLACES: [(&str, Place); 3] =
    [("CONTAINS", Place::Anywhere), ("STARTSWITH", Place::Start), ("ENDSWITH", Place::End)];
const OPERATORS: [&str; 9] =
    ["NOT", "AND", "OR", "BETWEEN", "IN", "IS", "CONTAINS", "STARTSWITH", "ENDSWITH"];
const COMPARISONS: &str = "=, <>, <, <=, >, >=, IS, BETWEEN, IN, CONTAINS, STARTSWITH or ENDSWITH";

#[derive(Debug)]
struct RocketMq;

impl Dialect for RocketMq {
    fn is_identifier_start(&self, c: char) -> bool {
        c.is_ascii_alphabetic() || matches!(c, '_' | '$')
    }

    fn is_identifier_part(&self, c: char) -> bool {
        self.is_identifier_start(c) || c.is_ascii_digit()
    }
}

struct Parser<'a> {
    /// The last is the end, and is never passed.
    tokens: &'a [TokenWithSpan],
    slots: BTreeMap<Box<[u8]>, Slot>,
    depth: usize,
}

impl Condition {
    pub fn parse(expression: &str) -> Result<Self, Error> {
        let mut tokens = Tokenizer::new(&RocketMq, expression)
            .tokenize_with_location()
            .map_err(|error| mistake(error.location, shown(&error.message.to_lowercase())))?;
        tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
        let end = tokens.last().map_or(Location::new(1, 1), |last| last.span.end);
        tokens.push(TokenWithSpan::at(Token::EOF, end, end));

        let mut parser = Parser { tokens: &tokens, slots: BTreeMap::new(), depth: 0 };
        let root = parser.any()?;
        let root = parser.condition(root)?;
        parser.expect(&Token::EOF, "AND, OR or the end")?;
        Ok(Self { root, slots: parser.slots })
    }
}

fn mistake(Location { line, column }: Location, what: impl Display) -> Error {
    Error::BadFilter(format!("the SQL92 filter has a mistake at line {line}, column {column}: {what}"))
}

fn not(inner: Expr) -> Expr {
    Expr::Not(inner.into())
}

fn less(left: Expr, right: Expr) -> Expr {
    Expr::Less([left, right].into())
}

fn negated_if(is_negated: bool, inner: Expr) -> Expr {
    if is_negated { not(inner) } else { inner }
}

/// An operand, and where it begins.
struct Operand(Expr, Location);

impl Operand {
    fn numeric(self) -> Result<Expr, Error> {
        match self.0 {
            Expr::Number(_) | Expr::Property(_) => Ok(self.0),
            _ => Err(mistake(
                self.1,
                "only numbers and properties have an order; write a number without quotes",
            )),
        }
    }

    fn not_null(self) -> Result<Expr, Error> {
        match self.0 {
            Expr::Null => Err(mistake(self.1, "nothing equals NULL; write IS NULL or IS NOT NULL")),
            _ => Ok(self.0),
        }
    }

    fn property(self) -> Result<Slot, Error> {
        match self.0 {
            Expr::Property(slot) => Ok(slot),
            _ => Err(mistake(self.1, "expected the name of a property")),
        }
    }
}

impl<'a> Parser<'a> {
    fn any(&mut self) -> Result<Expr, Error> {
        self.chain("OR", Self::all, Expr::Any)
    }

    fn all(&mut self) -> Result<Expr, Error> {
        self.chain("AND", Self::negation, Expr::All)
    }

    fn chain(
        &mut self,
        word: &str,
        term: fn(&mut Self) -> Result<Expr, Error>,
        join: fn(Vec<Expr>) -> Expr,
    ) -> Result<Expr, Error> {
        let first = term(self)?;
        if !self.is_at(word) {
            return Ok(first);
        }
        let mut terms = vec![self.condition(first)?];
        while self.take_word(word) {
            let next = term(self)?;
            terms.push(self.condition(next)?);
        }
        Ok(join(terms))
    }

    fn negation(&mut self) -> Result<Expr, Error> {
        if self.take_word("NOT") {
            let inner = self.nested(Self::negation)?;
            return self.condition(inner).map(not);
        }
        let left = self.operand()?;
        self.comparison(left)
    }

    /// Returns `left` itself if no operator follows it.
    fn comparison(&mut self, left: Operand) -> Result<Expr, Error> {
        let sign = self.peek();
        if matches!(sign, Token::Eq | Token::Neq) {
            self.advance();
            let sides = [left.not_null()?, self.operand()?.not_null()?];
            return Ok(negated_if(*sign == Token::Neq, Expr::Equal(sides.into())));
        }
        if matches!(sign, Token::Lt | Token::LtEq | Token::Gt | Token::GtEq) {
            self.advance();
            let (left, right) = (left.numeric()?, self.operand()?.numeric()?);
            let strict =
                if matches!(sign, Token::Lt | Token::GtEq) { less(left, right) } else { less(right, left) };
            return Ok(negated_if(matches!(sign, Token::LtEq | Token::GtEq), strict));
        }
        if self.take_word("IS") {
            let is_negated = self.take_word("NOT");
            self.expect_word("NULL")?;
            return Ok(negated_if(is_negated, Expr::Equal([left.0, Expr::Null].into())));
        }
        let is_negated = self.take_word("NOT");
        if self.take_word("BETWEEN") {
            self.range(left.numeric()?).map(|within| negated_if(is_negated, within))
        } else if self.take_word("IN") {
            Ok(negated_if(is_negated, Expr::In(left.property()?, self.choices()?)))
        } else if let Some((_, place)) = PLACES.into_iter().find(|(word, _)| self.take_word(word)) {
            Ok(Expr::Has { property: left.property()?, part: self.text()?, place, is_negated })
        } else if is_negated {
            Err(self.expected("BETWEEN, IN, CONTAINS, STARTSWITH or ENDSWITH"))
        } else {
            Ok(left.0)
        }
    }

    fn range(&mut self, value: Expr) -> Result<Expr, Error> {
        let (at, low) = (self.location(), self.operand()?.numeric()?);
        self.expect_word("AND")?;
        let high = self.operand()?.numeric()?;
        if let (Expr::Number(low), Expr::Number(high)) = (&low, &high)
            && low.order(*high) == Some(Ordering::Greater)
        {
            return Err(mistake(at, "the lower bound of BETWEEN comes first"));
        }
        Ok(not(Expr::Any(vec![less(value.clone(), low), less(high, value)])))
    }

    fn choices(&mut self) -> Result<BTreeSet<Box<[u8]>>, Error> {
        self.expect(&Token::LParen, "`(`")?;
        let mut choices = BTreeSet::from([self.text()?]);
        while self.take(&Token::Comma) {
            choices.insert(self.text()?);
        }
        self.expect(&Token::RParen, "`,` or `)`").map(|()| choices)
    }

    fn text(&mut self) -> Result<Box<[u8]>, Error> {
        let Token::SingleQuotedString(text) = self.peek() else {
            return Err(self.expected("text in single quotes"));
        };
        self.advance();
        Ok(text.as_bytes().into())
    }

    fn operand(&mut self) -> Result<Operand, Error> {
        let at = self.location();
        let operand = if self.take(&Token::LParen) {
            let inner = self.nested(Self::any)?;
            if !self.take(&Token::RParen) {
                return self.condition(inner).and(Err(self.expected("AND, OR or `)`")));
            }
            inner
        } else if self.take(&Token::Plus) {
            self.nested(Self::operand)?.numeric()?
        } else if self.take(&Token::Minus) {
            Expr::Number(match self.nested(Self::operand)?.0 {
                // No literal is the least whole number, so this cannot overflow.
                Expr::Number(Number::Whole(whole)) => Number::Whole(-whole),
                Expr::Number(Number::Real(real)) => Number::Real(-real),
                _ => return Err(mistake(at, "only a number can have a minus sign")),
            })
        } else {
            self.atom()?
        };
        Ok(Operand(operand, at))
    }

    fn atom(&mut self) -> Result<Expr, Error> {
        let atom = match self.peek() {
            Token::SingleQuotedString(text) => Expr::Text(text.as_bytes().into()),
            Token::Number(digits, _) => {
                let is_whole = digits.bytes().all(|byte| byte.is_ascii_digit());
                let number =
                    if is_whole { digits.parse().ok().map(Number::Whole) } else { Number::parse(digits) };
                Expr::Number(number.ok_or_else(|| self.expected("a number that fits in 64 bits"))?)
            }
            _ if self.is_at("TRUE") => Expr::Truth(true),
            _ if self.is_at("FALSE") => Expr::Truth(false),
            _ if self.is_at("NULL") => Expr::Null,
            Token::Word(word)
                if word.quote_style.is_none() && !OPERATORS.iter().any(|word| self.is_at(word)) =>
            {
                let next = self.slots.len();
                Expr::Property(*self.slots.entry(word.value.as_bytes().into()).or_insert(next))
            }
            _ => return Err(self.expected("a property, a number or text in single quotes")),
        };
        self.advance();
        Ok(atom)
    }

    /// Refuses a value that was just read where a condition belongs.
    fn condition(&self, read: Expr) -> Result<Expr, Error> {
        match read {
            Expr::Number(_) | Expr::Text(_) | Expr::Property(_) => Err(self.expected(COMPARISONS)),
            _ => Ok(read),
        }
    }

    fn nested<T>(&mut self, read: fn(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        if self.depth == MAX_DEPTH {
            return Err(mistake(self.location(), format_args!("it is nested more than {MAX_DEPTH} deep")));
        }
        self.depth += 1;
        read(self).inspect(|_| self.depth -= 1)
    }

    fn peek(&self) -> &'a Token {
        &self.tokens[0].token
    }

    fn location(&self) -> Location {
        self.tokens[0].span.start
    }

    fn advance(&mut self) {
        self.tokens = &self.tokens[usize::from(self.tokens.len() > 1)..];
    }

    fn is_at(&self, word: &str) -> bool {
        let Token::Word(found) = self.peek() else { return false };
        found.quote_style.is_none() && found.value.eq_ignore_ascii_case(word)
    }

    fn take(&mut self, token: &Token) -> bool {
        (self.peek() == token).then(|| self.advance()).is_some()
    }

    fn take_word(&mut self, word: &str) -> bool {
        self.is_at(word).then(|| self.advance()).is_some()
    }

    fn expect(&mut self, token: &Token, what: &str) -> Result<(), Error> {
        if self.take(token) { Ok(()) } else { Err(self.expected(what)) }
    }

    fn expect_word(&mut self, word: &str) -> Result<(), Error> {
        if self.take_word(word) { Ok(()) } else { Err(self.expected(word)) }
    }

    fn expected(&self, what: &str) -> Error {
        let found = match self.peek() {
            Token::EOF => "the end".into(),
            token => format!("`{}`", shown(&token.to_string())),
        };
        mistake(self.location(), format_args!("expected {what}, found {found}"))
    }
}
