# Regenerates meta_cohorts.tsv and meta_expected.tsv. Run it in this directory.
library(metafor)
set.seed(1)
z <- qnorm(0.975)
cohorts <- expected <- NULL

# `value` and `error` are on the analysis scale. `reported_error` is the column standard_error of a study.
pool <- function(trait, metric, model, value, error, invert, reported_error) {
  limits <- cbind(invert(value - z * error), invert(value + z * error))
  cohorts <<- rbind(cohorts, data.frame(
    cohort = letters[seq_along(value)], trait, score = "prs", group = "all", metric, model,
    estimate = invert(value), ci_low = apply(limits, 1, min), ci_high = apply(limits, 1, max),
    n = 1000 * seq_along(value), standard_error = reported_error
  ))
  fit <- rma(yi = value, sei = error, method = "DL")
  expected <<- rbind(expected, data.frame(
    trait, score = "prs", metric, model, estimate = invert(fit$beta[1]), ci_low = invert(fit$ci.lb),
    ci_high = invert(fit$ci.ub), tau2 = fit$tau2, i2 = fit$I2 / 100, p_heterogeneity = fit$QEp, cohorts = fit$k
  ))
}

error <- runif(5, 0.03, 0.08)
pool("t2d", "odds_ratio_per_sd", "full", rnorm(5, 0.5, 0.2), error, exp, error)
pool("t2d", "observed_expected", "frozen", rnorm(5, 0, 0.3), error, exp, error)
auc <- runif(5, 0.6, 0.75)
pool("t2d", "auc", "full", qlogis(auc), error, plogis, error * auc * (1 - auc))
pool("t2d", "auc", "incremental", rnorm(5, 0.05, 0.02), error / 5, identity, error / 5)
pool("t2d", "liability_r2", "incremental", rnorm(5, 0.3, 0.05), error / 3, function(x) tanh(x)^2, 1)
pool("height", "beta_per_sd", "full", rnorm(3, 0.4, 0.01), error[1:3], identity, error[1:3])
pool("cad", "hazard_ratio_per_sd", "full", c(0.2, 0.5), error[1:2], exp, error[1:2])

write.table(cohorts, "meta_cohorts.tsv", sep = "\t", quote = FALSE, row.names = FALSE)
write.table(expected, "meta_expected.tsv", sep = "\t", quote = FALSE, row.names = FALSE)
