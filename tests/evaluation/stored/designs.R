# Simulates designs.tsv, and writes R's estimates for it to designs.expected.tsv.
# Run in this directory: Rscript designs.R (R 4.2.2, survival 3.5.3, survey 4.1.1).
suppressMessages({library(survival); library(survey)})
set.seed(1)
n <- 600
d <- data.frame(
  set = rep(1:n, rep_len(c(2, 3, 5, 8, 1, 12), n))[1:n],
  centre = sample(4, n, TRUE, c(0.5, 0.3, 0.15, 0.05)),
  family = sample(rep(1:(n / 3), 3)),
  age = round(rnorm(n, 55, 8)),
  sex = rbinom(n, 1, 0.5)
)
d$prs <- round(rnorm(n) + d$centre / 3, 4)
liability <- 0.4 * d$prs + (d$age - 55) / 25 + rnorm(n)[d$set] / 2 - d$centre / 3 + rnorm(n)
d$y <- round(liability, 4)
d$case <- as.integer(liability > 0)
d$time <- ceiling(20 * exp(-liability / 2))
d$entry <- floor(d$time * runif(n) / 2)
d$event <- rbinom(n, 1, 0.6)
d$weight <- sample(1:4, n, TRUE) * (2 - d$case)
d$set_weight <- sample(1:4, n, TRUE)[d$set]
write.table(d, "designs.tsv", sep = "\t", quote = FALSE, row.names = FALSE)

rows <- list()
record <- function(design, metric, model, values) {
  values <- c(as.numeric(values), NA, NA, NA)
  rows[[length(rows) + 1]] <<- data.frame(
    design, metric, model, estimate = values[1], standard_error = values[2], ci_low = values[3], ci_high = values[4]
  )
}
record_fit <- function(design, fit, limits = confint(fit)) {
  for (term in c("age", "sex", "z")) {
    record(design, "coefficient", term, c(coef(fit)[term], sqrt(vcov(fit)[term, term]), limits[term, ]))
  }
}
r2 <- function(formula, w = NULL) summary(do.call(lm, list(formula, d, weights = w)))$r.squared
record_r2 <- function(design, response, base, w = NULL) {
  covariates <- r2(reformulate(base, response), w)
  record(design, "r2", "covariates", covariates)
  record(design, "r2", "score", r2(reformulate("z", response), w))
  record(design, "r2", "incremental", r2(reformulate(c(base, "z"), response), w) - covariates)
}
record_concordance <- function(design, metric, response, fit, stratum = rep(1, n), w = rep(1, n)) {
  predictor <- as.matrix(d[c("age", "sex", "z")]) %*% coef(fit)[c("age", "sex", "z")]
  for (model in c("score", "full")) {
    x <- if (model == "score") d$z else predictor
    result <- concordance(response ~ x + strata(stratum), weights = w, reverse = metric == "c_index")
    record(design, metric, model, result$concordance)
  }
}
d$follow_up <- Surv(d$entry, d$time, d$event)
control <- glm.control(epsilon = 1e-12)

d$z <- as.numeric(scale(d$prs))
for (column in c("set", "centre")) {
  d$stratum <- d[[column]]
  record_fit(paste("quantitative", column, "none"), lm(y ~ age + sex + z + factor(stratum), d))
  record_r2(paste("quantitative", column, "none"), "y", c("age", "sex", "factor(stratum)"))
  design <- paste("binary", column, "none")
  fit <- clogit(case ~ age + sex + z + strata(stratum), d, method = "exact")
  record_fit(design, fit)
  record(design, "lrt_chisq", "partial", 2 * (logLik(fit) - logLik(clogit(case ~ age + sex + strata(stratum), d))))
  record_concordance(design, "auc", d$case, fit, d$stratum)
  if (column == "centre") record_r2(design, "case", c("age", "sex", "factor(stratum)"))
  design <- paste("survival", column, "none")
  fit <- coxph(follow_up ~ age + sex + z + strata(stratum), d)
  record_fit(design, fit)
  record_concordance(design, "c_index", d$follow_up, fit, d$stratum)
}
d$quintile <- relevel(cut(d$z, quantile(d$z, 0:5 / 5), 1:5, include.lowest = TRUE), "3")
fit <- clogit(case ~ quintile + age + sex + strata(set), d, method = "exact")
for (level in c(1, 2, 4, 5)) record("binary set none", "quantile", level, exp(coef(fit)[paste0("quintile", level)]))

standardize <- function(w) {
  design <- svydesign(~1, weights = w, data = d)
  (d$prs - coef(svymean(~prs, design))) / sqrt(coef(svyvar(~prs, design)))
}
d$z <- standardize(d$weight)
sample_design <- svydesign(~1, weights = ~weight, data = d)
for (column in c("none", "centre")) {
  base <- c("age", "sex", if (column == "centre") "factor(centre)")
  stratum <- if (column == "centre") d$centre else rep(1, n)
  design <- paste("quantitative", column, "weight")
  record_fit(design, svyglm(reformulate(c(base, "z"), "y"), sample_design))
  record_r2(design, "y", base, d$weight)
  design <- paste("binary", column, "weight")
  fit <- svyglm(reformulate(c(base, "z"), "case"), sample_design, family = quasibinomial, control = control)
  record_fit(design, fit)
  record_concordance(design, "auc", d$case, fit, stratum, d$weight)
  if (column == "none") record(design, "brier", "full", weighted.mean((d$case - fitted(fit))^2, d$weight))
  design <- paste("survival", column, "weight")
  terms <- c("age", "sex", "z", if (column == "centre") "strata(centre)")
  fit <- svycoxph(reformulate(terms, "Surv(entry, time, event)"), sample_design)
  record_fit(design, fit)
  record_concordance(design, "c_index", d$follow_up, fit, stratum, d$weight)
}
cuts <- coef(svyquantile(~z, sample_design, 1:4 / 5, ci = FALSE))
sample_design <- update(sample_design, quintile = relevel(cut(z, c(-Inf, cuts, Inf), 1:5), "3"))
fit <- svyglm(y ~ quintile + age + sex, sample_design)
for (level in c(1, 2, 4, 5)) {
  term <- paste0("quintile", level)
  record("quantitative none weight", "quantile", level, c(coef(fit)[term], NA, confint(fit)[term, ]))
}

# A matched set of weight w counts as w sets.
d$z <- standardize(d$set_weight)
copies <- transform(d[rep(1:n, d$set_weight), ], copy = sequence(d$set_weight))
fit <- clogit(case ~ age + sex + z + strata(set, copy), copies, method = "exact")
record("binary set set_weight", "coefficient", "z", coef(fit)["z"])
record("binary set set_weight", "auc", "score", concordance(case ~ z + strata(set, copy), copies)$concordance)
fit <- svycoxph(Surv(entry, time, event) ~ age + sex + z + strata(set), svydesign(~set, weights = ~set_weight, data = d))
record_fit("survival set set_weight", fit)

# Relatives in different centres. coxph omits the factor G / (G - 1).
fit <- coxph(follow_up ~ age + sex + prs + strata(centre), d, cluster = family)
record("families", "coefficient", "prs", c(coef(fit)["prs"], sqrt(vcov(fit)["prs", "prs"] * 200 / 199)))

write.table(do.call(rbind, rows), "designs.expected.tsv", sep = "\t", quote = FALSE, row.names = FALSE)
