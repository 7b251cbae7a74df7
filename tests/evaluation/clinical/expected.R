# Writes expected.tsv. Run from the repository's root: Rscript tests/evaluation/clinical/expected.R
library(survival)
suppressMessages(library(survey))
out <- list()
store <- function(name, fit, contrast) {
  terms <- names(contrast)
  out[[name]] <<- c(sum(contrast * coef(fit)[terms]), sqrt(drop(contrast %*% vcov(fit)[terms, terms] %*% contrast)))
}
tight <- glm.control(epsilon = 1e-13)

d <- read.delim("tests/evaluation/clinical/clinical.tsv.gz")
d$z <- as.numeric(scale(d$prs))
store("binary age", glm(y ~ sex + z * age, binomial, d, control = tight), c("z:age" = 1))
store("binary sex=1 effect", glm(y ~ age + z * sex, binomial, d, control = tight), c(z = 1, "z:sex" = 1))
store("quantitative age", lm(crp ~ sex + z * age, d), c("z:age" = 1))
design <- svydesign(~1, weights = ~w, data = d)
ratio <- svyratio(~y, ~qrisk, design)
out[["weighted observed_expected"]] <- c(coef(ratio), SE(ratio) / coef(ratio))
store("weighted calibration_slope", svyglm(y ~ qlogis(qrisk), design, family = quasibinomial, control = tight), c("qlogis(qrisk)" = 1))

s <- read.delim("tests/reference/survival.tsv.gz")
s$z <- as.numeric(scale(s$prs))
store("survival age", coxph(Surv(years, event) ~ sex + z * age, s), c("z:age" = 1))
s$w <- 0.5 + (seq_len(nrow(s)) - 1) %% 7
at <- summary(survfit(Surv(years, event) ~ 1, s, weights = w, robust = TRUE), times = 8)
out[["weighted incidence"]] <- c(1 - at$surv, at$std.err)
uno <- concordance(Surv(years, event) ~ prs, s, weights = w, reverse = TRUE, timewt = "n/G2", ymax = 8)
out[["weighted uno_c_index"]] <- c(uno$concordance, sqrt(uno$var))

f <- read.delim("tests/evaluation/clinical/sibs.tsv")
f$z <- as.numeric(scale(f$prs))
store("fixed effects", lm(y ~ z + fam, f), c(z = 1))
f$mean <- ave(f$z, f$fam)
f$deviation <- f$z - f$mean
fit <- svyglm(y ~ deviation + mean, svydesign(~fam, weights = ~1, data = f[ave(f$z, f$fam, FUN = length) > 1, ]))
store("within_family", fit, c(deviation = 1))
store("between_family", fit, c(mean = 1))
store("family_difference", fit, c(mean = 1, deviation = -1))

values <- signif(do.call(rbind, out), 12)
write.table(data.frame(name = names(out), estimate = values[, 1], standard_error = values[, 2]),
            "tests/evaluation/clinical/expected.tsv", sep = "\t", quote = FALSE, row.names = FALSE)
